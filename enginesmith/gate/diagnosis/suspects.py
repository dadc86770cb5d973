"""The faults worth trying on a group's tokens, the cheap and the likely first."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from enginesmith.engine.runtime import Request
from enginesmith.gate.reference.scores import NO_FAULT, AdapterShape, Continuation, Fault, Slicing
from enginesmith.model.tokens import Tokens

_CHATML = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
_SLICINGS: dict[Slicing, str] = {
    "0.16": "as TensorRT-LLM 0.16's C++ runtime does, with wrong sizes for k, v and down_proj",
    "0.16 down_proj": "with down_proj's input divided by TP twice, as in TensorRT-LLM 0.16",
    "0.16 attention": "with k and v taken as hidden x hidden, as in TensorRT-LLM 0.16",
    "rank 0": "with every rank given rank 0's slice",
}


@dataclass(frozen=True)
class Suspect:
    """A fault that the reference can be given, and the words for a finding if it fits."""

    cause: str
    summary: str
    fault: Fault = NO_FAULT
    rewrite: Callable[[Continuation], Continuation] = replace
    """Builds in a fault that is in what the runtime was given, not in how it computes."""


NOT_APPLIED = Suspect(
    "adapter_not_applied",
    "The adapter is not applied: these are the base model's answers.",
    rewrite=partial(replace, adapter=None),
)
NOT_MERGED = Suspect(
    "adapter_not_applied", "The merged adapter is not in the weights.", Fault(unmerged=True)
)


def prompt_suspects(bos_id: int | None) -> Iterator[Suspect]:
    """Yield the faults of a runtime that reports the right ids and then computes with others."""

    def without_first(continuation: Continuation) -> Continuation:
        return replace(
            continuation, prompt_ids=continuation.prompt_ids[1:] or continuation.prompt_ids
        )

    def without_bos(continuation: Continuation) -> Continuation:
        return without_first(continuation) if continuation.prompt_ids[0] == bos_id else continuation

    if bos_id is not None:
        yield Suspect("bos_missing", "The prompt's BOS token is missing.", rewrite=without_bos)
        yield Suspect(
            "bos_doubled",
            "The prompt gets a BOS token too many.",
            rewrite=lambda continuation: replace(
                continuation, prompt_ids=(bos_id, *continuation.prompt_ids)
            ),
        )
    yield Suspect("bos_missing", "The prompt's first token is lost.", rewrite=without_first)


def template_suspects(requests: Sequence[Request], tokens: Tokens) -> Iterator[Suspect]:
    """Yield the chat templates that a server may use in place of the model's own."""
    chats = [request for request in requests if request.messages]

    def text_of(chat: Request) -> str:
        return chat.text or str(tokens.tokenizer.decode(chat.prompt_ids))

    def suspect(how: str, render: Callable[[str, str], str]) -> Suspect:
        prompts = {
            chat.prompt_ids: tuple(
                tokens.tokenizer.encode(render(text_of(chat), chat.messages[-1].content))
            )
            for chat in chats
        }

        def rewrite(each: Continuation) -> Continuation:
            return replace(each, prompt_ids=prompts.get(each.prompt_ids, each.prompt_ids))

        return Suspect("other_chat_template", f"The chat is sent {how}.", rewrite=rewrite)

    if chats:
        yield suspect("without the template's default system prompt", _from_user_turn)
        yield suspect("in ChatML, not in the model's template", lambda _, q: _CHATML.format(q))
        yield suspect("in no template", lambda _, question: question)


def _from_user_turn(text: str, _question: str) -> str:
    turn = re.search(r"<[^<>]+>\s*user", text)
    return text[turn.start() :] if turn else text


def setting_suspect(fault: Fault) -> Suspect:
    """Return the suspect for a setting of the model that got lost."""
    if fault.window_lost:
        return Suspect("window_lost", "The model's sliding attention window got lost.", fault)
    return Suspect("rope_lost", f"The model's RoPE {fault.rope} got lost.", fault)


def swap_suspects(names: Sequence[str]) -> list[Suspect]:
    """Return a suspect for each adapter that may answer in another's place."""
    return [
        Suspect(
            "wrong_adapter",
            f"Requests that did not ask for it are answered with the adapter '{name}'.",
            rewrite=partial(replace, adapter=name),
        )
        for name in names
    ]


def slicing_suspects(tp_size: int) -> list[Suspect]:
    """Return the known ways to slice an adapter wrongly across ranks."""
    return [
        Suspect(
            "adapter_sliced",
            f"The adapter is wrongly sliced across the {tp_size} ranks, {how}.",
            Fault(slicing=slicing, tp_size=tp_size),
        )
        for slicing, how in _SLICINGS.items()
        if tp_size > 1
    ]


def module_suspects(shapes: Sequence[AdapterShape]) -> list[Suspect]:
    """Return a suspect for each module in which an adapter may be lost."""
    return [
        Suspect("adapter_module_lost", f"The adapter is lost in {name}.", Fault(lost_module=name))
        for name in sorted({name for shape in shapes for name in shape.modules})
    ]


def layer_suspects(shapes: Sequence[AdapterShape]) -> list[Suspect]:
    """Return a suspect for each layer in which an adapter may be lost."""
    return [
        Suspect("adapter_layer_lost", f"The adapter is lost in layer {n}.", Fault(lost_layer=n))
        for n in sorted({number for shape in shapes for number in shape.layers})
    ]


def scale_suspect(scale: float) -> Suspect:
    """Return the suspect that the adapter is applied at this multiple of its scale."""
    summary = f"The adapter is applied at about {scale:.2g} times its scale."
    return Suspect("adapter_scale", summary, Fault(scale=scale))
