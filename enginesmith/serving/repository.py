"""Writes a release's Triton model repository, with its paths still relative."""

import hashlib
import shutil
from pathlib import Path
from typing import Any

from enginesmith.engine.info import read_engine
from enginesmith.engine.runtime import Bundle
from enginesmith.errors import InputError
from enginesmith.lora.packed import CONFIG_FILE, WEIGHTS_FILE
from enginesmith.model.tokens import load_tokens
from enginesmith.serving.configs import BLS, DRAFT, ENGINE, Configs
from enginesmith.serving.models import text
from enginesmith.serving.settings import ServingSettings

_PACKAGE = "serving_models"
_SHARED = ("__init__", "protocol", "tensors")
# The modules of each Python model, its entry point first.
_MODULES = {
    "preprocessing": ("preprocessing", "text"),
    "postprocessing": ("postprocessing", "text"),
    BLS: ("bls", "generation", "adapters", "speculation", "text"),
    ENGINE: ("embedded_engine", "lora_cache"),
    DRAFT: ("embedded_engine", "lora_cache"),
}
_PROBES = ("Hello, world!", "  two  spaces\n\tand 1234567 digits ", "naïve café 你好 🙂")


def write_template(
    bundle: Bundle, settings: ServingSettings, out: Path, *, draft_tokens: int = 0
) -> None:
    """`draft_tokens` defaults to as many as the target can check."""
    engine, tokens = bundle.engine, load_tokens(bundle.tokenizer_dir)
    draft = read_engine(bundle.draft_dir) if bundle.draft_dir else None
    draft_tokens = draft_tokens or engine.max_draft_len
    if draft and not 0 < draft_tokens <= engine.max_draft_len:
        raise InputError(
            f"The engine checks at most {engine.max_draft_len} draft tokens, too few for its "
            f"draft. Build it with max_draft_len {max(draft_tokens, 1)} or more."
        )
    task_ids = {name: task_id(folder) for name, folder in bundle.adapters.items()}
    configs = Configs(engine, draft, draft_tokens, tokens, task_ids, settings)
    for name, config in configs.texts().items():
        (out / name).mkdir(parents=True)
        (out / name / "config.pbtxt").write_text(config, encoding="utf-8")
        if name in _MODULES and (engine.toolchain == "torch" or name not in (ENGINE, DRAFT)):
            _write_python_model(out / name / "1", _MODULES[name])
    if tokens.tokenizer is not None:
        _export_tokenizer(tokens.tokenizer, out / "preprocessing" / "1" / "tokenizer")


def task_id(adapter_dir: Path) -> int:
    """From the content, because the engine keeps the first weights that it sees under an id."""
    digest = hashlib.sha256()
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        with (adapter_dir / name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return int.from_bytes(digest.digest()[:8]) >> 11  # 53 bits survive every JSON parser


def _write_python_model(folder: Path, modules: tuple[str, ...]) -> None:
    (folder / _PACKAGE).mkdir(parents=True)
    for module in (*modules, *_SHARED):
        source = Path(text.__file__).with_name(f"{module}.py")
        shutil.copyfile(source, folder / _PACKAGE / source.name)
    (folder / "model.py").write_text(f"from {_PACKAGE}.{modules[0]} import TritonPythonModel\n")


def _export_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Save the tokenizer that transformers runs, which it may have rebuilt from the model's files.

    Triton then needs no transformers, whose version in NVIDIA's image could give other ids.
    """
    name = type(tokenizer).__name__
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(f"Triton cannot serve {name}. Give the model a tokenizer.json.")
    folder.mkdir()
    (folder / "tokenizer.json").write_text(tokenizer.backend_tokenizer.to_str(), encoding="utf-8")
    exported = text.load_tokenizer(folder)
    for probe in (*_PROBES, f"a{tokenizer.eos_token or ''} b"):
        if text.encode(exported, probe, True) != tokenizer.encode(probe):
            raise InputError(
                f"{name} gives other ids for {probe!a} than its own tokenizer.json does, so "
                "Triton cannot serve it. Give the model a tokenizer.json that holds all its rules."
            )
