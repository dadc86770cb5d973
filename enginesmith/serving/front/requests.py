"""The bodies of OpenAI's two requests, and which of their fields can be honoured."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from enginesmith.errors import did_you_mean
from enginesmith.serving.front.backend import ApiError

MAX_CHOICES = 128
_LOWEST_TEMPERATURE = 1e-5  # below it, dividing by the temperature overflows
# Fields that never change an answer.
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("parallel_tool_calls", "include_obfuscation", "annotations"),
}
# Fields that cannot be honoured, with those of their values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("tools", "functions", "tool_calls"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("audio", "moderation", "refusal", "verbosity", "web_search_options"), ()),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "reasoning_effort": (),
    "logit_bias": ({},),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
}


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_prompts(value: Any) -> Any:
    is_ids = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if is_ids else _as_list(value)


def _as_text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only parts of the type 'text' are supported")
    return "\n".join(part["text"] for part in content)


class _Fields(BaseModel):
    """A JSON object in which null means the default, and no field is dropped in silence."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None}
        for name in sorted(given.keys() - cls.model_fields.keys() - _IGNORED):
            if name not in _UNSUPPORTED:
                hint = did_you_mean(name[:100], cls.model_fields)
                raise ApiError(f"There is no field {name[:100]!r}.{hint}", name[:100])
            if given[name] not in _UNSUPPORTED[name]:
                message = f"This server does not support '{name}'. Leave it out."
                raise ApiError(message, name, code="unsupported_parameter")
        return given


class _StreamOptions(_Fields):
    include_usage: bool = False


class _Message(_Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_as_text)]
    name: str | None = None


class Body(_Fields):
    """The fields that chat and completions share. The last four are vLLM's additions."""

    model: str
    max_tokens: int | None = Field(default=None, ge=1)
    temperature: float = Field(default=1, ge=0, le=2)
    top_p: float = Field(default=1, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    stop: Annotated[list[Annotated[str, Field(max_length=256)]], BeforeValidator(_as_list)] = Field(
        default=[], max_length=16
    )
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    top_k: int = Field(default=0, ge=-1, le=1024)
    stop_token_ids: list[int] = Field(default=[], max_length=1024)
    ignore_eos: bool = False
    return_token_ids: bool = False

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Read a request's body, or raise ApiError for its first mistake."""
        try:
            return cls.model_validate(from_json(data, allow_inf_nan=False))
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            where, problem = first["loc"], first["msg"].removeprefix("Value error, ")
            if not where:
                raise ApiError("The body must be a JSON object.") from None
            raise ApiError(f"{'.'.join(map(str, where))}: {problem}.", str(where[0])) from None
        except ValueError as error:
            raise ApiError(f"The body is not JSON: {error}.") from None

    @property
    def is_greedy(self) -> bool:
        """Whether every token is to be the likeliest one."""
        return self.temperature < _LOWEST_TEMPERATURE or self.top_p == 0 or self.top_k == 1

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to list, or None for no log-probabilities at all."""
        raise NotImplementedError

    def _check_alternatives(self, name: str) -> None:
        is_likeliest = self.is_greedy and not (self.presence_penalty or self.frequency_penalty)
        if (self.alternatives or 0) > is_likeliest:
            raise ApiError(
                f"Only the chosen token's log-probability is known, so '{name}' can be 0, or 1 at "
                "temperature 0.",
                name,
                code="unsupported_value",
            )


class ChatBody(Body):
    """A request to /v1/chat/completions."""

    messages: list[_Message] = Field(min_length=1, max_length=4096)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0)

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def chat(self) -> list[dict[str, str]]:
        """The messages as chat templates take them. These know `developer` as `system`."""
        return [
            message.model_dump(exclude_none=True)
            | ({"role": "system"} if message.role == "developer" else {})
            for message in self.messages
        ]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
        self._check_alternatives("top_logprobs")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self


class CompletionBody(Body):
    """A request to /v1/completions."""

    prompt: Annotated[list[str | list[int]], BeforeValidator(_as_prompts)] = Field(
        min_length=1, max_length=MAX_CHOICES
    )
    logprobs: int | None = Field(default=None, ge=0)

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (choices := len(self.prompt) * self.n) > MAX_CHOICES:
            raise ApiError(f"The prompts times n make {choices} choices, over {MAX_CHOICES}.", "n")
        self._check_alternatives("logprobs")
        self.max_tokens = self.max_tokens or 16
        return self
