"""The gate on any engine folder, outside the pipeline."""

import logging
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from enginesmith.checkpoint.quantized import read_checkpoint_config
from enginesmith.engine.info import EngineInfo, Limits, read_engine
from enginesmith.engine.runtime import Bundle
from enginesmith.errors import InputError
from enginesmith.files import read_json
from enginesmith.gate.job import GateJob
from enginesmith.gate.report import Report
from enginesmith.gate.run import run_gate
from enginesmith.gate.settings import GateSettings, check_prompts, tightest_limits
from enginesmith.lora import convert_adapter
from enginesmith.lora.spec import read_adapter
from enginesmith.model.config import read_model
from enginesmith.model.spec import ModelSpec
from enginesmith.model.tokens import VOCABULARY_FILES
from enginesmith.model.weights import check_weight_files
from enginesmith.pipeline.bundle import assemble_bundle
from enginesmith.pipeline.provenance import other_weights
from enginesmith.registry.manifest import TRITON_FOLDER, read_fetched
from enginesmith.runtimes import drop_doubted, load_runtime
from enginesmith.sources import local_copy
from enginesmith.toolchains import load_toolchain
from enginesmith.toolchains.settings import ToolchainSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Originals:
    """What the engine should answer like. Each is a folder, an s3:// prefix or a Hub id."""

    model: str
    revision: str | None = None
    adapters: Mapping[str, str]
    merged: Sequence[str] = ()

    @property
    def labels(self) -> dict[str, str]:
        """What a report says the engine was compared with."""
        model = f"{self.model} at {self.revision}" if self.revision else self.model
        return {"model": model} | {f"adapters/{name}": at for name, at in self.adapters.items()}


def validate_folder(
    folder: Path,
    originals: Originals,
    settings: GateSettings,
    workdir: Path,
    *,
    checkpoint: Path | None = None,
    reproduce: str = "",
) -> Report:
    """`folder` is an engine, or a fetched release whose own files are then the ones that run."""
    release = Bundle(folder) if (folder / "manifest.json").is_file() else None
    shipped = release.adapters if release else {}
    engine = release.engine if release else read_engine(folder)
    if checkpoint:
        read_checkpoint_config(checkpoint)
    is_embedded = engine.toolchain == "torch"
    chosen = ToolchainSettings(
        name=engine.toolchain, version=None if is_embedded else engine.version
    )
    if release and not release.has_engine:
        chosen = chosen.model_copy(update={"backend": "pytorch"})
        if "runtimes" not in settings.model_fields_set:
            settings = settings.model_copy(update={"runtimes": ("openai",)})
    toolchain = load_toolchain(chosen)
    runtimes = [load_runtime(name, toolchain.target) for name in settings.runtimes]
    doubts = [doubt for runtime in runtimes for doubt in runtime.doubts(engine)]
    if "runtimes" not in settings.model_fields_set:
        runtimes, doubts = drop_doubted(runtimes, engine)
    for doubt in doubts:
        log.warning("warning: %s", doubt)
    if not is_embedded:
        toolchain.measure(engine.world_size)

    configs = local_copy(originals.model, "model", revision=originals.revision, weights=False)
    _check_model(configs, engine, settings, tightest_limits(runtimes, engine))
    adapters = {name: local_copy(source, "adapter") for name, source in originals.adapters.items()}
    merged = [local_copy(source, "adapter") for source in originals.merged]
    with tempfile.TemporaryDirectory(prefix="enginesmith-") as scratch:
        packed = {name: Path(scratch, "packed", name) for name in adapters}
        weights = cache(lambda: local_copy(originals.model, "model", revision=originals.revision))
        for name, original in adapters.items():
            model = read_model(configs)
            _check_adapter(name, original, model, engine)
            convert_adapter(original, packed[name], model=model, dtype=engine.dtype, base=weights)
        model_dir = weights()
        check_weight_files(model_dir)
        bundle = assemble_bundle(
            Path(scratch, "bundle"),
            model=release.model_folders if release else {"engine": folder},
            tokenizer=release.tokenizer_dir if release else model_dir,
            adapters=packed | shipped,
        )
        # The repository that `serve` runs, with any edits, and not the template it came from.
        if release and (folder / TRITON_FOLDER).is_dir() and adapters.keys() <= shipped.keys():
            shutil.copytree(folder / TRITON_FOLDER, bundle.triton_template_dir)
        manifest = read_fetched(folder) if release else None
        built_from = manifest.sources if manifest else {}
        given = {"model": model_dir} | {f"adapters/{name}": path for name, path in adapters.items()}
        job = GateJob(
            bundle=bundle,
            runtimes=runtimes,
            settings=settings,
            model_dir=model_dir,
            adapters=adapters,
            merged=merged,
            workdir=workdir,
            sources=originals.labels
            | ({"engine key": manifest.keys["engine"]} if manifest else {}),
            mismatch=lambda key: other_weights(built_from.get(key, {}), given[key]),
            checkpoint=(lambda: checkpoint) if checkpoint else None,
            reproduce=reproduce,
            title=str(folder),
            for_release=False,
        )
        report = run_gate(job)
    if unchecked := sorted(shipped.keys() - adapters.keys()):
        note = f"Not checked, as no --adapter gave the original: {', '.join(unchecked)}."
        return report.model_copy(update={"notes": (*report.notes, note)})
    return report


def _check_model(configs: Path, engine: EngineInfo, settings: GateSettings, limits: Limits) -> None:
    vocab_size = read_json(configs / "config.json").get("vocab_size", engine.vocab_size)
    if vocab_size != engine.vocab_size:
        raise InputError(
            f"The engine has a vocabulary of {engine.vocab_size} and the model one of "
            f"{vocab_size}. Give --model the model that the engine was built from."
        )
    has_tokenizer = any((configs / name).exists() for name in VOCABULARY_FILES)
    check_prompts(settings, engine.vocab_size, limits, has_tokenizer)


def _check_adapter(name: str, original: Path, model: ModelSpec, engine: EngineInfo) -> None:
    needed, room = read_adapter(original, model).capacity, engine.lora
    if room is None:
        raise InputError(
            f"The engine was built without LoRA, so it cannot run the adapter '{name}'. Build it "
            "with lora_plugin or, if the adapter was folded in, pass it with --merged."
        )
    missing = sorted(set(needed.modules) - set(room.modules))
    if missing or needed.max_rank > room.max_rank:
        raise InputError(
            f"The adapter '{name}' needs rank {needed.max_rank} in {', '.join(needed.modules)}, "
            f"but the engine has rank {room.max_rank} in {', '.join(room.modules)}. Build it with "
            "those lora_target_modules and that max_lora_rank."
        )
