"""Turns a checkpoint into an engine folder. Blocks of one shape are compiled once per machine."""

import json
import logging
import shutil
import tempfile
import zipfile
from contextlib import ExitStack
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock

from enginesmith.engine.info import Limits
from enginesmith.errors import InputError, StageError
from enginesmith.files import link_or_copy, read_json, write_atomically, write_json
from enginesmith.hashing import digest_file, key_of
from enginesmith.machine import Target
from enginesmith.processes import run_process, side_by_side
from enginesmith.settings import load_settings
from enginesmith.startup import module_command
from enginesmith.toolchains.embedded.config import FORMAT_VERSION, Shape, read_config
from enginesmith.toolchains.embedded.native import compiler_environment

logger = logging.getLogger(__name__)

_COMPILER = "enginesmith.toolchains.embedded.compiler"
_COMPILE_SECONDS = 3600


def torch_build() -> str:
    """As `torch.__version__` gives it. The package's own version may lack the +cu130."""
    source = Path(str(metadata.distribution("torch").locate_file("torch/version.py"))).read_text()
    line = next(line for line in source.splitlines() if line.startswith("__version__"))
    return line.partition("=")[2].strip(" '\"")


def build_engine(
    checkpoint: Path,
    out: Path,
    flags: dict[str, Any],
    target: Target,
    scratch: Path,
    fresh: bool = False,
) -> None:
    shape = read_config(checkpoint).shape
    rank_files = [f"rank{rank}.safetensors" for rank in range(shape.world_size)]
    if missing := [name for name in rank_files if not (checkpoint / name).is_file()]:
        raise InputError(f"{checkpoint} lacks {', '.join(missing)}. Convert the model again.")
    built_for = {"torch": torch_build(), "device": target.gpu}
    blocks = _compiled_blocks(_signatures(shape, built_for), target, scratch, fresh)
    out.mkdir(parents=True, exist_ok=True)
    for name, path in blocks.items():
        shutil.copyfile(path, out / f"{name}.pt2")
    for name in rank_files:
        link_or_copy(checkpoint / name, out / name)
    build_config = {name: flags[name] for name in Limits.model_fields} | {
        "max_beam_width": 1,
        "max_draft_len": flags.get("max_draft_len", 0),
        "plugin_config": {"lora_plugin": flags.get("lora_plugin")},
        "lora_config": {
            "lora_target_modules": flags.get("lora_target_modules", []),
            "max_lora_rank": flags.get("max_lora_rank", 0),
        },
    }
    config = {
        "format_version": FORMAT_VERSION,
        "toolchain": "torch",
        "version": target.version,
        "built_for": built_for,
        "pretrained_config": read_json(checkpoint / "config.json"),
        "build_config": build_config,
    }
    write_json(out / "config.json", config)


def _signatures(shape: Shape, built_for: dict[str, str]) -> list[dict[str, Any]]:
    """All that each block's code depends on. Depth, limits and adapters are not among it."""
    sources = [Path(__file__).with_name(name) for name in ("blocks.py", "compiler.py", "native.py")]
    common = built_for | {
        "code": [digest_file(path).blake3 for path in sources],
        "dtype": shape.dtype,
        "hidden_size": shape.hidden_size,
        "epsilon": shape.norm_epsilon,
    }
    attention = {
        "block": "attention",
        "heads": shape.rank_heads,
        "kv_heads": shape.rank_kv_heads,
        "head_size": shape.head_size,
        "qk_norm": shape.qk_norm,
    }
    mlp = {"block": "mlp", "intermediate_size": shape.rank_intermediate_size}
    return [common | attention, common | mlp]


def _compiled_blocks(
    signatures: list[dict[str, Any]], target: Target, scratch: Path, fresh: bool = False
) -> dict[str, Path]:
    cache = load_settings().tools_dir / "blocks"
    cache.mkdir(parents=True, exist_ok=True)
    paths = {s["block"]: cache / f"{s['block']}-{key_of(s)[:32]}.pt2" for s in signatures}
    with ExitStack() as locks:
        for path in paths.values():
            locks.enter_context(FileLock(path.with_suffix(".lock")))
        if missing := [s for s in signatures if fresh or not _is_intact(paths[s["block"]])]:
            for name, package in _compile(missing, target, scratch).items():
                write_atomically(paths[name], package)
    return paths


def _is_intact(package: Path) -> bool:
    try:
        with zipfile.ZipFile(package) as archive:
            return archive.testzip() is None
    except (OSError, zipfile.BadZipFile):
        return False


def _compile(signatures: list[dict[str, Any]], target: Target, scratch: Path) -> dict[str, bytes]:
    names = [signature["block"] for signature in signatures]
    logger.info("Compiling %s for %s", " and ".join(names), target)
    # Not in `scratch`: the compiler's command lines break on a path with a space in it.
    with tempfile.TemporaryDirectory(prefix="enginesmith-compile-") as folder:
        jobs = [
            partial(_compile_block, signature, target, Path(folder, name), scratch / f"{name}.log")
            for name, signature in zip(names, signatures, strict=True)
        ]
        return dict(zip(names, side_by_side(jobs), strict=True))


def _compile_block(signature: dict[str, Any], target: Target, folder: Path, log: Path) -> bytes:
    folder.mkdir()
    package = folder / "block.pt2"
    outcome = run_process(
        [*module_command(_COMPILER), json.dumps(signature), package],
        log,
        timeout_seconds=_COMPILE_SECONDS,
        env={
            "TORCHINDUCTOR_CACHE_DIR": str(folder),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            **compiler_environment(target.gpu, folder),
        },
    )
    if outcome.failure:
        tail = "\n".join(outcome.log_tail.splitlines()[-20:])
        raise StageError(f"The block compiler {outcome.failure}. Its output ends:\n{tail}")
    return package.read_bytes()
