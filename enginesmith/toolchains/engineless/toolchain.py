"""TensorRT-LLM's PyTorch backend behind the toolchain interface."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from enginesmith.checkpoint import check_tensors
from enginesmith.engine.info import Limits
from enginesmith.errors import InputError
from enginesmith.files import read_json, write_json
from enginesmith.mistakes import all_mistakes, mistake
from enginesmith.model.weights import check_weight_files
from enginesmith.toolchains.engineless.flags import TRANSLATED, translate
from enginesmith.toolchains.flags.table import NEWEST
from enginesmith.toolchains.interface import EnginePlan, EngineRequest
from enginesmith.toolchains.settings import ToolchainSettings
from enginesmith.toolchains.trtllm.checks import check
from enginesmith.toolchains.trtllm.defects import modules_at_risk
from enginesmith.toolchains.trtllm.staging import stage_model
from enginesmith.toolchains.trtllm.toolchain import TrtllmWorker
from enginesmith.toolchains.trtllm.versions import exact_version, series_of

_FIRST_SERIES = (1, 2)
_HANDS_OUT_WEIGHTS = (
    "This release holds the model's original weights, which an engine does not. Whoever may read "
    "its name in the store gets them, also if they only fetch that name's engines. Check the "
    "model's licence, and use a name of its own if they should not."
)


class EnginelessToolchain(TrtllmWorker):
    """Plans a release that trtllm-serve runs from the original weights."""

    def __init__(self, settings: ToolchainSettings) -> None:
        version = settings.version and exact_version(settings.version)
        if not version or series_of(version) < _FIRST_SERIES:
            raise InputError(
                "toolchain: `backend: pytorch` needs an exact `version` from 1.2 on, such as "
                f"1.2.1 or 1.3.0{f', not {version}' if version else ''}."
            )
        super().__init__(version, settings.gpu, "pytorch")

    def plan(self, request: EngineRequest) -> EnginePlan:
        with all_mistakes():
            mistake(*_refusals(request))
            plain = {"quantization": None, "draft_tokens": 0, "is_draft": False}
            request = request.model_copy(update=plain)
            resolution = translate(request)
            doubts = check(request, resolution, NEWEST, self._gpu())
        flags = resolution.flags
        return EnginePlan(
            flags={name: flags[name] for name in TRANSLATED},
            limits=Limits.model_validate(flags),
            command=(),
            warnings=(_HANDS_OUT_WEIGHTS, *resolution.notes, *doubts, *_doubts(request)),
        )

    def measure(self, gpus_needed: int = 1, *, to_build: bool = True) -> dict[str, Any]:
        found = super().measure(gpus_needed)
        # Only an engine is tied to the builds of these.
        return {name: found[name] for name in found if name not in ("tensorrt", "libraries")}


def stage_for_serving(source: Path, folder: Path, request: EngineRequest) -> None:
    """Check a model's weights, and fill `folder` with the view of it that trtllm-serve reads."""
    (check_tensors if request.model.family else check_weight_files)(source)
    stage_model(source, folder, request.model)
    config = folder / "config.json"  # the backend computes in the dtype that this file names
    write_json(config, read_json(config) | {"torch_dtype": request.dtype})


def _refusals(request: EngineRequest) -> Iterator[str]:
    way_out = "or build an engine with `backend: tensorrt` and version 1.2"
    if request.quantization:
        yield f"quantization: the pytorch backend does not quantize. Remove it, {way_out}."
    if request.draft_tokens:
        yield f"draft: a release without an engine cannot speculate. Remove it, {way_out}."
    if request.merges_adapters:
        yield (
            "adapters: `merge: true` changes the weights, and a release without an engine holds "
            "the originals. Remove `merge`, or merge the adapter with PEFT first."
        )


def _doubts(request: EngineRequest) -> Iterator[str]:
    model = request.model
    if not model.family:
        yield f"Only validation will show whether the pytorch backend runs {model.architecture}."
    # This backend splits adapters with the same C++ code as engines do.
    modules = request.lora.modules if request.lora else ()
    for module, why in modules_at_risk(model, request.tp_size, modules, NEWEST).items():
        yield f"An adapter's {module} may fail validation at TP {request.tp_size}, because {why}."
