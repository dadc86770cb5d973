"""The recipe's `validate` section."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from enginesmith.engine.info import EngineInfo, Limits
from enginesmith.engine.runtime import Runtime
from enginesmith.errors import InputError
from enginesmith.mistakes import all_mistakes, checking
from enginesmith.prompts import Prompts
from enginesmith.values import LONGEST_WAIT_SECONDS, BatchSize, Count, OneOrMore, Section, Tokens

# Part of every verdict's key. Raise it with any change to the suite or the rules:
# tests/gate/test_version.py fails until you do.
JUDGE_VERSION = 3


class GateSettings(Section):
    """What the gate asks each runtime, and how strictly it judges."""

    runtimes: OneOrMore[str] = Field(default=("python", "cpp"), min_length=1)
    prompts: Prompts = ()
    """Text, sent as it is, or token ids. Added to the suite."""
    prompts_file: str | None = None
    """More prompts, from a text, JSON or CSV file. Planning moves them into `prompts`."""
    suite: Literal["standard", "none"] = "standard"
    max_new_tokens: Tokens = 32
    long_prompt_tokens: Tokens = 4096
    """The long prompt's length, if the runtime takes that much."""
    max_long_prompt_tokens: Tokens = 40_000
    """It grows up to this length to cross the model's attention windows and original context."""
    long_generation_tokens: Tokens = 128
    max_batch_size: BatchSize = 8
    tolerance: Annotated[float, Field(ge=0.5, le=10)] = 1.0
    """Multiplies the measured noise floor, and with it every limit."""
    log_probs: bool = True
    """Whether log-probabilities are judged too, in the runtimes that give them."""
    max_kl_divergence: Annotated[float, Field(gt=0)] | None = None
    """How far a quantized checkpoint's predictions may be from the original's, in nats a token."""
    timeout_seconds: Annotated[Count, Field(le=LONGEST_WAIT_SECONDS)] = 1800
    """For each runtime."""

    @field_validator("runtimes")
    @classmethod
    def _each_once(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(names))


def tightest_limits(runtimes: Iterable[Runtime], engine: EngineInfo) -> Limits:
    """Return the limits of the runtime that takes the shortest prompts."""
    return min((runtime.limits(engine) for runtime in runtimes), key=longest_prompt)


@all_mistakes()
def check_prompts(
    settings: GateSettings, vocab_size: int, limits: Limits, has_tokenizer: bool
) -> None:
    """Refuse what can be seen to be wrong without loading the tokenizer."""
    if settings.suite == "none" and not settings.prompts:
        raise InputError(
            "validate: `suite: none` with no prompts would check nothing. Add prompts, or use "
            "`suite: standard`."
        )
    for number, prompt in enumerate(settings.prompts, start=1):
        if not isinstance(prompt, str):
            with checking():
                check_prompt_ids(number, prompt, vocab_size, longest_prompt(limits), "the engine")
        elif not has_tokenizer:
            raise InputError(
                f"validate: prompt {number} is text, but the model has no tokenizer. Give token "
                "ids, such as [1, 17, 42], or add tokenizer.json to the model."
            )


def longest_prompt(limits: Limits) -> int:
    """Return the longest prompt that leaves room for one token of answer."""
    return min(limits.max_input_len, limits.max_seq_len - 1)


def check_prompt_ids(
    number: int, ids: tuple[int, ...], vocab_size: int, longest: int, taker: str
) -> None:
    """Refuse a prompt that is empty, too long for `taker`, or outside the vocabulary."""
    if not ids:
        raise InputError(f"validate: prompt {number} has no tokens. Write some text in it.")
    if max(ids) >= vocab_size:
        raise InputError(
            f"validate: prompt {number} holds token id {max(ids)}, but the model's vocabulary has "
            f"{vocab_size} entries. Use ids from 0 to {vocab_size - 1}."
        )
    if len(ids) > longest:
        raise InputError(
            f"validate: prompt {number} has {len(ids):,} tokens, but {taker} takes at most "
            f"{longest:,}. Shorten it, or raise max_input_len and max_seq_len."
        )


def identity(settings: GateSettings) -> dict[str, Any]:
    """Return the settings that can change a verdict, and the judge's version, for a key."""
    chosen = settings.model_dump(mode="json", exclude={"timeout_seconds", "prompts_file"})
    return chosen | {"runtimes": sorted(settings.runtimes), "judge": JUDGE_VERSION}
