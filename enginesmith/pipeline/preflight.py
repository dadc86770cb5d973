"""Checks that are only worth their time when there is work to do, made before any of it."""

from collections.abc import Callable, Collection
from pathlib import Path

from enginesmith import serving
from enginesmith.errors import InputError
from enginesmith.files import LFS_POINTER
from enginesmith.gate.settings import check_prompt_ids, longest_prompt, tightest_limits
from enginesmith.mistakes import all_mistakes, checking
from enginesmith.pipeline.context import Context
from enginesmith.pipeline.plan import Plan
from enginesmith.pipeline.stage import Stage
from enginesmith.sources.files import SourceFiles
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
