"""Plans and builds engines through the toolchain alone, without Prefect or a store."""

from enginesmith.checkpoint import convert_checkpoint
from enginesmith.engine.info import LoraCapacity
from enginesmith.engine.runtime import Bundle
from enginesmith.lora import convert_adapter
from enginesmith.lora.spec import read_adapter
from enginesmith.model.config import read_model
from enginesmith.model.spec import ModelSpec
from enginesmith.toolchains import load_toolchain
from enginesmith.toolchains.interface import BuildJob, ConvertJob, EngineRequest
from enginesmith.toolchains.settings import ToolchainSettings
from tests.support.pipeline import write_recipe

OLD, NEW, NEWEST = "0.16.0", "1.2.1", "1.3.0"
LLAMA_3B = ModelSpec(
    architecture="LlamaForCausalLM",
    family="llama",
    source_dtype="bfloat16",
    hidden_size=3072,
    intermediate_size=8192,
    num_layers=28,
    num_heads=24,
    num_kv_heads=8,
    head_size=128,
    vocab_size=128256,
    max_positions=131072,
    tied_embeddings=True,
    rope_scaling={"rope_type": "llama3", "factor": 32.0},
)


def toolchain(version=NEW, gpu="A100-80GB"):
    return load_toolchain(ToolchainSettings(name="tensorrt_llm", version=version, gpu=gpu))


def plan(flags="", version=NEW, gpu="A100-80GB", model=None, **fields):
    """`model` holds changes to LLAMA_3B."""
    spec = LLAMA_3B.model_copy(update=model)
    request = EngineRequest(**{"model": spec, "dtype": "float16", "flags": flags} | fields)
    return toolchain(version, gpu).plan(request)


def lora(*modules, rank=8):
    return LoraCapacity(modules=modules, max_rank=rank)


def build_job(root, model, version=NEW, adapters=(), calibration=(), **fields):
    """Converts the checkpoint, and returns the job that would build root/engine from it."""
    spec = read_model(model)
    needs = [read_adapter(folder, spec).capacity for folder in adapters]
    modules = sorted({module for need in needs for module in need.modules})
    needed = lora(*modules, rank=max(need.max_rank for need in needs)) if needs else None
    request = EngineRequest(**{"model": spec, "dtype": "float16", "lora": needed} | fields)
    checkpoint = root / "checkpoint"
    for folder in (checkpoint, root / "engine", root / "scratch"):
        folder.mkdir(parents=True)
    if request.quantization or not spec.family:
        job = ConvertJob(request, model, calibration, checkpoint, root / "scratch")
        toolchain(version).convert(job)
    else:
        layout = request.model_dump(include={"dtype", "tp_size", "pp_size"})
        convert_checkpoint(model, checkpoint, **layout)
    engine_plan = toolchain(version).plan(request)
    return BuildJob(
        request, engine_plan, checkpoint, root / "engine", root / "scratch", root / "timing.cache"
    )


def build_bundle(root, model, version=NEW, adapters=None, **fields):
    adapters = adapters or {}
    job = build_job(root, model, version, adapters.values(), **fields)
    toolchain(version).build(job)
    (root / "tokenizer").symlink_to(model)
    for name, folder in adapters.items():
        (out := root / "adapters" / name).mkdir(parents=True)
        convert_adapter(folder, out, model=job.request.model, dtype=job.request.dtype)
    return Bundle(root, model_dir=model)


def trtllm_recipe(
    folder, model, version=NEW, gpu="A100-80GB", adapters=None, runtimes=("python", "cpp"), **keys
):
    """Float16 at TP 2, with the standard suite."""
    defaults = {
        "toolchain": {"name": "tensorrt_llm", "version": version, "gpu": gpu},
        "build": "--gemm_plugin auto --max_batch_size 4 --max_seq_len 96",
        "adapters": {n: a if isinstance(a, dict) else str(a) for n, a in (adapters or {}).items()},
        "validate": {"runtimes": list(runtimes), "max_new_tokens": 16},
    }
    return write_recipe(folder, model, **defaults | keys)


def engineless_recipe(folder, model, adapters=None, version=NEWEST, gpu="A100-80GB", **keys):
    """The twin of `trtllm_recipe`, with its runtimes left to the default."""
    defaults = {
        "toolchain": {"name": "tensorrt_llm", "version": version, "gpu": gpu, "backend": "pytorch"},
        "build": "--max_batch_size 4 --max_seq_len 96",
        "validate": {"max_new_tokens": 16},
    }
    return trtllm_recipe(folder, model, adapters=adapters, **defaults | keys)
