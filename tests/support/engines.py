"""Real engines of the torch toolchain, built without Prefect or a store."""

import tempfile
from pathlib import Path

import pytest

from enginesmith.engine.info import LoraCapacity
from enginesmith.engine.runtime import Bundle
from enginesmith.toolchains import load_toolchain
from enginesmith.toolchains.interface import BuildJob, ConvertJob, EngineRequest
from enginesmith.toolchains.settings import ToolchainSettings


def build_bundle(
    root,
    model_dir,
    adapters=None,
    *,
    dtype="float16",
    tp_size=2,
    pp_size=1,
    flags=None,
    merge=(),
    draft=None,
    draft_tokens=4,
    draft_tp_size=None,
    compiled=True,
    gpu=None,
    quantization=None,
):
    """Convert and build a model, its PEFT `adapters` by name, and the model in `draft`.

    With `compiled=False` the engine folder is the bare checkpoint, which only `python` runs.
    """
    from enginesmith.lora import convert_adapter
    from enginesmith.model.config import read_model

    adapters, model = adapters or {}, read_model(model_dir)
    common = {"dtype": dtype, "flags": flags or {}}
    target = EngineRequest(
        model=model,
        tp_size=tp_size,
        pp_size=pp_size,
        lora=capacity_for(adapters.values(), model),
        draft_tokens=draft_tokens if draft else 0,
        quantization=quantization,
        **common,
    )
    if compiled:
        build_engine(root / "engine", model_dir, target, merge=merge, gpu=gpu)
    else:
        convert(root / "engine", model_dir, target, merge)
    if draft:
        request = EngineRequest(
            model=read_model(draft), tp_size=draft_tp_size or tp_size, is_draft=True, **common
        )
        build_engine(root / "draft", draft, request, gpu=gpu)
    for name, folder in adapters.items():
        (root / "adapters" / name).mkdir(parents=True)
        convert_adapter(folder, root / "adapters" / name, model=model, dtype=dtype)
    (root / "tokenizer").mkdir()
    for path in model_dir.iterdir():
        if path.suffix in (".json", ".txt", ".model", ".jinja") and ".index" not in path.suffixes:
            (root / "tokenizer" / path.name).write_bytes(path.read_bytes())
    return Bundle(root)


def capacity_for(adapters, model):
    from enginesmith.lora.spec import read_adapter

    needs = [read_adapter(folder, model).capacity for folder in adapters]
    if not needs:
        return None
    modules = sorted({module for need in needs for module in need.modules})
    return LoraCapacity(modules=modules, max_rank=max(need.max_rank for need in needs))


def convert(out, model_dir, request, merge=()):
    from enginesmith.checkpoint import convert_checkpoint

    out.mkdir(parents=True)
    if request.quantization:
        toolchain = load_toolchain(ToolchainSettings())
        return toolchain.convert(ConvertJob(request, model_dir, (), out, out))
    layout = request.model_dump(include={"dtype", "tp_size", "pp_size"})
    return convert_checkpoint(model_dir, out, merge=merge, **layout)


def build_engine(out, model_dir, request, *, merge=(), gpu=None):
    toolchain = load_toolchain(ToolchainSettings(gpu=gpu))
    plan = toolchain.plan(request)
    out.mkdir(parents=True)
    with tempfile.TemporaryDirectory(dir=out.parent) as folder:
        scratch = Path(folder)
        convert(scratch / "checkpoint", model_dir, request, merge)
        toolchain.build(
            BuildJob(request, plan, scratch / "checkpoint", out, scratch, scratch / "timing.cache")
        )


@pytest.fixture(scope="session")
def tiny_bundle(tmp_path_factory, tiny_model, tiny_adapters):
    """float16 at TP 2, with the adapters `support` and `tone`. Shared: copy it to change it."""
    return build_bundle(tmp_path_factory.mktemp("bundle"), tiny_model, tiny_adapters)
