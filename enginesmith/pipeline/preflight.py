"""Checks that are only worth their time when there is work to do, made before any of it."""

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from enginesmith import serving
from enginesmith.bench.dataset import encode_prompts
from enginesmith.bench.run import benchmark_limits
from enginesmith.checkpoint import check_tensors
from enginesmith.errors import InputError
from enginesmith.files import LFS_POINTER
from enginesmith.gate.settings import check_prompt_ids, longest_prompt, tightest_limits
from enginesmith.lora import check_adapter_tensors
from enginesmith.mistakes import all_mistakes, checking
from enginesmith.model.tokens import VOCABULARY_FILES
from enginesmith.model.weights import check_weight_files
from enginesmith.pipeline.context import Context
from enginesmith.pipeline.folders import about, source_folder
from enginesmith.pipeline.plan import Plan
from enginesmith.pipeline.stage import Stage
from enginesmith.pipeline.stages.build import engine_key
from enginesmith.pipeline.stages.convert import checkpoint_key
from enginesmith.pipeline.stages.lora import Lora
from enginesmith.sources.files import SourceFiles
from enginesmith.sources.source import Source
from enginesmith.store import Store


def check_machine(context: Context, pending: Collection[Stage]) -> None:
    """Refuse a run that would do every step here, if this machine cannot."""
    plan, steps = context.plan, {stage.step for stage in pending}
    if steps - {"prepare"}:
        context.toolchain.measure(plan.ranks, to_build="build" in steps)
    if not any(stage.name == "validate" for stage in pending):
        return
    for runtime in plan.load_runtimes():
        no_server = runtime.serves_repository and serving.why_unavailable(plan.target.toolchain)
        if obstacle := no_server or runtime.why_unavailable():
            raise InputError(f"The {runtime.name} runtime cannot run here. {obstacle}")


def check_local_weights(plan: Plan, store: Store) -> None:
    """Check the headers of weights in folders, unless they have been converted before."""
    spec = plan.model.request.model
    checks: list[tuple[Source, Callable[[Path], object]]] = []
    adapters = [
        s for n, s in plan.adapters.items() if not store.lookup("adapter", Lora(plan, n).key)
    ]
    for part in plan.parts:
        if not (
            store.lookup("engine", engine_key(part))
            or store.lookup("checkpoint", checkpoint_key(part))
        ):
            checks.append(
                (part.source, check_tensors if part.request.model.family else check_weight_files)
            )
            adapters += part.merged
    # What only a merged adapter may do has been refused from the configs of the others.
    check_adapter = partial(check_adapter_tensors, model=spec, merged=True)
    checks += [(source, check_adapter) for source in adapters]
    for source, check in checks:
        if source.reference.scheme == "folder":
            with checking(), about(source), source_folder(source, store) as folder:
                check(folder)


def check_tokenizer(plan: Plan, store: Store) -> None:
    """Refuse a tokenizer that does not load, and text prompts that do not fit the engine."""
    source, engine = plan.model.source, plan.model.expected_engine
    folder = SourceFiles(source, store).small_files()
    try:
        encode = _encoder(folder)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise InputError(
            f"The tokenizer of {source.reference} does not load: {error}. Download it again; in "
            "a git clone, run `git lfs pull`."
        ) from None
    longest = longest_prompt(tightest_limits(plan.load_runtimes(), engine))
    with all_mistakes():
        for number, prompt in enumerate(plan.recipe.gate.prompts, start=1):
            if encode and isinstance(prompt, str) and (ids := tuple(encode(prompt))):
                with checking():
                    check_prompt_ids(number, ids, engine.vocab_size, longest, "the engine")
        # Without tokenizer.json there may still be a tokenizer, which only the worker can load.
        is_known = encode or not any((folder / name).exists() for name in VOCABULARY_FILES)
        if (benchmark := plan.recipe.benchmark) and is_known:
            limits = benchmark_limits(benchmark, engine, plan.recipe.serving)
            with checking():
                encode_prompts(benchmark, encode, engine.vocab_size, limits)


def _encoder(folder: Path) -> Callable[[str], list[int]] | None:
    """Without transformers, which imports torch. It leaves out BOS, so it never counts too many."""
    if (path := folder / "tokenizer.json").exists():
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(path))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return lambda text: tokenizer.encode(text, add_special_tokens=False).ids
    path = folder / "tokenizer.model"
    if path.exists() and path.read_bytes().startswith(LFS_POINTER):
        raise ValueError("tokenizer.model is a git-lfs pointer")
    return None
