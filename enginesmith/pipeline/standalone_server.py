"""The gate on a running OpenAI-compatible server, outside the pipeline."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from enginesmith.checkpoint.gguf_file import gguf_quantization
from enginesmith.checkpoint.quantized import read_checkpoint_config
from enginesmith.engine.info import EngineInfo, Limits
from enginesmith.engine.runtime import Bundle
from enginesmith.errors import InputError, did_you_mean
from enginesmith.files import read_json
from enginesmith.gate.job import GateJob
from enginesmith.gate.report import Report
from enginesmith.gate.run import model_lengths, run_gate
from enginesmith.gate.server.listing import LLAMA_CPP, Listing
from enginesmith.gate.server.runtime import ServerRuntime, check_url
from enginesmith.gate.settings import GateSettings, check_prompts
from enginesmith.model.tokens import Tokens, load_tokens
from enginesmith.model.weights import check_weight_files
from enginesmith.pipeline.standalone import Originals
from enginesmith.sources import local_copy
from enginesmith.values import DTYPE_BYTES, MAX_TOKENS

QUANTIZATIONS = {"int8": "W8A8", "int4": "W4A16_AWQ", "fp8": "FP8"}
"""For each word of --quantization, the format whose rounding the gate then allows for."""
_COARSEST_DTYPE = "bfloat16"


@dataclass(frozen=True, kw_only=True)
class Server:
    """A running server, and what its protocol does not tell."""

    url: str
    api_key: str | None = None
    model: str | None = None
    """Its name for the model, if it lists several."""
    dtype: str | None = None
    quantization: str | None = None
    checkpoint: Path | None = None
    """The quantized checkpoint, torch engine or GGUF file that it runs."""


@dataclass(frozen=True)
class _ServerBundle(Bundle):
    """Stands for a release whose files are on another machine."""

    described: EngineInfo | None = None

    @property
    def engine(self) -> EngineInfo:
        assert self.described is not None
        return self.described


def validate_server(
    server: Server, originals: Originals, settings: GateSettings, workdir: Path, reproduce: str = ""
) -> Report:
    """Ask a server the suite, and judge its answers against the originals."""
    url, declared = check_url(server.url), _declared_format(server)
    settings = settings.model_copy(update={"runtimes": (ServerRuntime.name,)})
    configs = local_copy(originals.model, "model", revision=originals.revision, weights=False)
    config, tokens = read_json(configs / "config.json"), load_tokens(configs)
    vocab_size = config.get("text_config", config).get("vocab_size")
    if not isinstance(vocab_size, int):
        raise InputError("The model's config.json has no vocab_size. Give a Hugging Face model.")
    check_prompts(settings, vocab_size, _limits(MAX_TOKENS, settings), bool(tokens.tokenizer))
    adapters = {name: local_copy(source, "adapter") for name, source in originals.adapters.items()}
    merged = [local_copy(source, "adapter") for source in originals.merged]

    runtime = ServerRuntime(url, originals.model, model=server.model, api_key=server.api_key)
    with closing(runtime):
        wanted = _wanted_context(settings, tokens, configs)
        context = runtime.prepare(tokens, vocab_size, adapters, wanted, settings.timeout_seconds)
        model_dir = local_copy(originals.model, "model", revision=originals.revision)
        check_weight_files(model_dir)
        engine = _describe(
            server, declared, runtime.listing, vocab_size, _limits(context, settings)
        )
        checkpoint = server.checkpoint if engine.quantization else None
        job = GateJob(
            bundle=_ServerBundle(workdir, described=engine),
            runtimes=[runtime],
            settings=settings,
            model_dir=model_dir,
            adapters=adapters,
            merged=merged,
            workdir=workdir,
            sources=originals.labels,
            checkpoint=(lambda: checkpoint) if checkpoint else None,
            reproduce=reproduce,
            title=url,
            for_release=False,
        )
        report = run_gate(job)
    listing = runtime.listing
    notes = [*report.notes, *runtime.notes]
    if report.verdict == "wrong" and not engine.quantization and listing.software != LLAMA_CPP:
        notes.append("If the server is quantized, say so with --checkpoint or --quantization.")
    words = [f"{listing.model} on {listing.software}", server.dtype, engine.quantization]
    changes = {"engine": ", ".join(filter(None, words)), "notes": tuple(notes)}
    return report.model_copy(update=changes)


def _declared_format(server: Server) -> dict[str, Any] | None:
    """Return the dtype and quantization that the options give, as a checkpoint's config does."""
    for option, word, known in (
        ("--dtype", server.dtype, DTYPE_BYTES),
        ("--quantization", server.quantization, QUANTIZATIONS),
    ):
        if word is not None and word not in known:
            raise InputError(f"{option}: '{word}' is unknown.{did_you_mean(word, known)}")
    if server.checkpoint and server.quantization:
        raise InputError("The checkpoint says how it is quantized. Remove --quantization.")
    if server.checkpoint is None:
        algorithm = QUANTIZATIONS.get(server.quantization or "")
        return {"quantization": {"quant_algo": algorithm}} if algorithm else None
    if server.checkpoint.is_dir():
        return read_checkpoint_config(server.checkpoint)
    return {"quantization": {"quant_algo": gguf_quantization(server.checkpoint)}}


def _describe(
    server: Server,
    declared: dict[str, Any] | None,
    listing: Listing,
    vocab_size: int,
    limits: Limits,
) -> EngineInfo:
    """Return what the gate needs to know of the engine. No server tells its dtype."""
    model = declared or {"quantization": {"quant_algo": _gguf_type(listing.bits_per_weight)}}
    return EngineInfo(
        toolchain="tensorrt_llm",
        version="",
        dtype=server.dtype or model.get("dtype", _COARSEST_DTYPE),
        tp_size=model.get("mapping", {}).get("tp_size", 1),
        pp_size=1,
        vocab_size=vocab_size,
        limits=limits,
        lora=None,
        quantization=(model.get("quantization") or {}).get("quant_algo"),
        max_draft_len=0,
        attention_window=None,
        config={"pretrained_config": model},
    )


def _gguf_type(bits_per_weight: float | None) -> str | None:
    """Return the coarsest type that a file of this size may hold. Embeddings take more bits."""
    if bits_per_weight is None or bits_per_weight >= 16:
        return None
    return "Q8_0" if bits_per_weight >= 8.5 else "Q4" if bits_per_weight >= 4.5 else "Q2"


def _wanted_context(settings: GateSettings, tokens: Tokens, configs: Path) -> int:
    """Return the most tokens that a request of the suite would have, if the server allowed."""

    def ids(prompt: str | Sequence[int]) -> Sequence[int]:
        return tokens.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt

    context, boundaries = model_lengths(configs)
    crossed = [min(2 * at, settings.max_long_prompt_tokens) for at in boundaries.values()]
    standard = [settings.long_prompt_tokens, *crossed] if settings.suite == "standard" else []
    longest = max(256, *standard, *(len(ids(prompt)) for prompt in settings.prompts))
    wanted = longest + max(settings.max_new_tokens, settings.long_generation_tokens)
    return min(wanted, context or wanted)


def _limits(context: int, settings: GateSettings) -> Limits:
    return Limits(
        max_batch_size=settings.max_batch_size,
        max_input_len=context - 1,
        max_seq_len=context,
        max_num_tokens=context,
    )
