"""What the front needs of the server behind it."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


class ApiError(Exception):
    """A request that gets an error in OpenAI's format. `param` names the field at fault."""

    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


@dataclass(frozen=True, kw_only=True)
class Generation:
    """One answer to generate. The front has checked it against the backend's limits."""

    prompt_ids: Sequence[int]
    max_tokens: int
    adapter: str | None
    temperature: float
    """Zero is greedy, and the next three fields then do not apply."""
    top_p: float
    top_k: int
    """Zero is no limit."""
    seed: int
    """From 0 to 2**64 - 1."""
    presence_penalty: float
    frequency_penalty: float
    stop_token_ids: Sequence[int]
    """These end the answer too."""
    ignore_eos: bool
    """Whether the release's own end ids are switched off."""
    log_probs: bool


@dataclass(frozen=True)
class Step:
    """The next tokens of an answer, without the id that ended it."""

    ids: Sequence[int]
    log_probs: Sequence[float] = ()
    """One for each id, if they were asked for."""
    finish_reason: FinishReason | None = None
    """Set in the last step."""


class Backend(ABC):
    """A running release that generates tokens."""

    max_input_len: int
    max_seq_len: int
    vocab_size: int
    takes_penalties: bool
    takes_seed = True

    @abstractmethod
    def generate(self, generation: Generation) -> AsyncGenerator[Step, None]:
        """Yield an answer's steps, or raise ApiError. Closing the generator frees the engine."""

    @abstractmethod
    def failure(self) -> str | None:
        """Return the reason that it can no longer answer, if there is one. This may block."""

    @abstractmethod
    async def close(self) -> None:
        """Close the connections that `generate` opened."""
