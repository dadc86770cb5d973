"""The requests that a runtime is asked, fitted to its limits and grouped by what they depend on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle

from enginesmith.engine.info import Limits
from enginesmith.engine.runtime import Request
from enginesmith.gate import prompts
from enginesmith.gate.prompts import Prompt, PromptWriter
from enginesmith.gate.settings import GateSettings, check_prompt_ids, longest_prompt
from enginesmith.model.tokens import Tokens

BASE, MIXED, SPECULATIVE = "base", "mixed batch", "speculative"
END_IDS, SINGLE = "end ids", "batch vs single"
QUANTIZATION, CHECKPOINT, QUALITY = "quantization", "quantized checkpoint", "loss in quality"

# Checks that repeat a prompt in another setting need only a few tokens.
SHORT_ANSWER = 12
_OWN_TEXT_TOKENS = 1024  # of the user's prompts, in the text that measures the loss in quality


@dataclass(frozen=True)
class Group:
    """Requests that depend on the same files, and so are run, judged and cached together."""

    name: str
    batches: tuple[tuple[Request, ...], ...]
    adapters: tuple[str, ...] = ()
    skipped: dict[str, str] = field(default_factory=dict)
    """Checks that do not apply, with the reason."""
    texts: tuple[tuple[int, ...], ...] = ()
    """Token ids that only the reference reads."""

    @property
    def requests(self) -> list[Request]:
        return [request for batch in self.batches for request in batch]


def adapter_check(name: str) -> str:
    """Return the name of the check, and of the group, that tries one adapter."""
    return f"adapter {name}"


def check_of(request: Request) -> str:
    """Return the name of the check that a request belongs to."""
    return request.id.rpartition("/")[0]


class Suite:
    """Writes one runtime's requests. Their ids name the check, and match across runtimes."""

    def __init__(
        self,
        settings: GateSettings,
        tokens: Tokens,
        vocab_size: int,
        limits: Limits,
        runtime: str,
        boundaries: Mapping[str, int] | None = None,
        always_stops: bool = False,
    ) -> None:
        """`boundaries` names the lengths past which the model attends in another way.

        With `always_stops`, no request asks the runtime to write on past an end id.
        """
        self._always_stops = always_stops
        reachable = (boundaries or {}).items()
        self._boundaries = {name: at for name, at in reachable if at < limits.max_seq_len - 1}
        self._settings, self._tokens, self._limits = settings, tokens, limits
        self._end_ids = tuple(id_ for id_ in tokens.end_ids if id_ < vocab_size)
        self._batch_size = min(limits.max_batch_size, settings.max_batch_size)
        self._longest = longest_prompt(limits)
        room = max(limits.max_seq_len // 2, limits.max_seq_len - settings.max_new_tokens)
        self._writer = PromptWriter(tokens, vocab_size, min(self._longest, room))
        own = [
            self._writer.whole(prompt) if isinstance(prompt, str) else Prompt(prompt)
            for prompt in settings.prompts
        ]
        for number, prompt in enumerate(own, start=1):
            taker = f"the {runtime} runtime"
            check_prompt_ids(number, prompt.ids, vocab_size, self._longest, taker)
        standard = self._standard_prompts() if settings.suite == "standard" else {}
        self._prompts = standard | ({"your prompts": own} if own else {})
        self._own = own
        self._every_prompt = [prompt for found in self._prompts.values() for prompt in found]

    def groups(self, adapters: Sequence[str], speculates: bool) -> list[Group]:
        """Return the groups for the base model, each adapter, the mixed batch and the draft."""
        groups = [self._base(), *map(self._adapter, adapters)]
        if adapters:
            groups.append(self._mixed(adapters))
        if speculates:
            requests = self._requests(SPECULATIVE, self._every_prompt[-3:])
            batches = tuple((each.model_copy(update={"speculate": True}),) for each in requests)
            groups.append(Group(SPECULATIVE, batches))
        return groups

    def quantization(self) -> Group:
        """Return the group that compares a quantized checkpoint with the original."""
        writer, room = self._writer, _OWN_TEXT_TOKENS
        texts = [prompt.ids for prompt in writer.passages()]
        for prompt in self._own:
            texts.append(prompt.ids[:room])
            room -= len(texts[-1])
        return Group(QUANTIZATION, (), texts=tuple(ids for ids in texts if len(ids) > 1))

    def _standard_prompts(self) -> dict[str, list[Prompt]]:
        writer = self._writer
        if self._tokens.tokenizer is None:
            return {"token ids": writer.short_seeded()}
        greeting, question = prompts.NON_ASCII
        return {
            "plain": [writer.plain(text) for text in prompts.PLAIN],
            "chat": [prompt for text in prompts.CHAT if (prompt := writer.chat(text))],
            "non-ASCII": [writer.plain(greeting), writer.chat(question) or writer.plain(question)],
        }

    def _base(self) -> Group:
        requests = [
            request
            for check, found in self._prompts.items()
            for request in self._requests(check, found)
        ]
        if self._settings.suite == "none":
            reached = max(len(request.prompt_ids) for request in requests)
            return Group(BASE, self._pack(requests), skipped=self._not_crossed(reached))
        skipped = {
            check: "the model has no usable chat template"
            for check, found in self._prompts.items()
            if not found
        }
        # Sharing a batch with the short answers saves steps, and has it outlive its neighbours.
        batches = self._pack([*requests, self._long_generation()])
        if self._batch_size > 1:
            batches += (tuple(self._requests(SINGLE, self._every_prompt[:1], SHORT_ANSWER)),)
        else:
            skipped[SINGLE] = "the batch size is 1"
        if not self._end_ids:
            skipped[END_IDS] = "the model declares no end id"
        leading = [self._writer.leading_to(id_) for id_ in self._end_ids]
        batches += self._pack(self._requests(END_IDS, leading, 4))
        long = self._long_prompt()
        skipped |= self._not_crossed(len(long.prompt_ids) + long.max_new_tokens - 1)
        return Group(BASE, (*batches, (long,)), skipped=skipped)

    def _long_generation(self) -> Request:
        has_text = self._tokens.tokenizer is not None
        start = self._writer.plain(prompts.STORY) if has_text else self._every_prompt[0]
        length = self._settings.long_generation_tokens
        (request,) = self._requests("long generation", [start], length)
        return request if self._always_stops else request.model_copy(update={"end_ids": ()})

    def _long_prompt(self) -> Request:
        new = max(1, min(SHORT_ANSWER, self._limits.max_seq_len // 4))
        most = min(self._longest, self._limits.max_seq_len - new)
        reach = min(most, self._settings.max_long_prompt_tokens)
        # A few tokens past a boundary would hardly show that it is handled wrongly.
        crossing = [
            min(at + max(at // 8, 16), reach)
            for at in self._boundaries.values()
            if at < reach + new - 1
        ]
        length = max([min(most, self._settings.long_prompt_tokens), *crossing])
        (request,) = self._requests("long prompt", [self._writer.long(length)], new)
        return request

    def _not_crossed(self, reached: int) -> dict[str, str]:
        """Return a skipped check for each boundary that the engine can pass and no request does."""
        why = (
            f"no request goes past {reached:,} tokens. That takes the standard suite, and a "
            "max_input_len and a validate.max_long_prompt_tokens above the boundary"
        )
        return {f"past {name}": why for name, at in self._boundaries.items() if at >= reached}

    def _adapter(self, name: str) -> Group:
        openings = self._writer.openings() if self._settings.suite == "standard" else []
        chosen = [*self._every_prompt, *openings]
        requests = self._requests(adapter_check(name), chosen, adapter=name)
        return Group(adapter_check(name), self._pack(requests), (name,))

    def _mixed(self, adapters: Sequence[str]) -> Group:
        """Put the base model in every batch with adapters, in turns first and last."""
        requests: list[Request] = []
        batches: tuple[tuple[Request, ...], ...] = ()
        # An adapter is likeliest to show on the user's prompts, or else on the last: a chat.
        telling = self._own[-len(adapters) :] or self._every_prompt[-1:]
        chosen = dict.fromkeys([self._every_prompt[0], *telling])
        beside_base = max(1, self._batch_size - 1)
        for start in range(0, len(adapters), beside_base):
            users = [None, *adapters[start : start + beside_base]]
            first = len(requests)
            for prompt, order in zip(chosen, cycle((users, users[::-1]))):
                for user in order:
                    requests += self._requests(MIXED, [prompt], SHORT_ANSWER, user, len(requests))
            batches += self._pack(requests[first:], len(users) * (self._batch_size // len(users)))
        if all(len(batch) == 1 for batch in batches):
            return Group(MIXED, (), tuple(adapters), {MIXED: "no two requests fit in one batch"})
        return Group(MIXED, batches, tuple(adapters))

    def _requests(
        self,
        check: str,
        chosen: Iterable[Prompt],
        new_tokens: int | None = None,
        adapter: str | None = None,
        taken: int = 0,
    ) -> list[Request]:
        wanted = new_tokens or self._settings.max_new_tokens
        return [
            Request(
                id=f"{check}/{number}",
                prompt_ids=prompt.ids,
                text=prompt.text,
                messages=prompt.messages,
                max_new_tokens=min(wanted, self._limits.max_seq_len - len(prompt.ids)),
                end_ids=self._end_ids,
                adapter=adapter,
            )
            for number, prompt in enumerate(chosen, start=taken + 1)
        ]

    def _pack(
        self, requests: Iterable[Request], size: int | None = None
    ) -> tuple[tuple[Request, ...], ...]:
        batches: list[tuple[Request, ...]] = []
        for request in requests:
            if batches and self._fits((*batches[-1], request), size or self._batch_size):
                batches[-1] += (request,)
            else:
                batches.append((request,))
        return tuple(batches)

    def _fits(self, batch: Sequence[Request], size: int) -> bool:
        """Tell whether the strictest runtime, which pads a batch to a rectangle, takes it."""
        lengths = [len(request.prompt_ids) for request in batch]
        most_new = max(request.max_new_tokens for request in batch)
        return (
            len(batch) <= size
            and sum(lengths) <= self._limits.max_num_tokens
            and max(lengths) + most_new <= self._limits.max_seq_len
        )
