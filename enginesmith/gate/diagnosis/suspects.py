"""The faults worth trying on a group's tokens, the cheap and the likely first."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from enginesmith.gate.reference.scores import NO_FAULT, AdapterShape, Continuation, Fault, Slicing

_SLICINGS: dict[Slicing, str] = {
    "0.16": "as TensorRT-LLM 0.16's C++ runtime does, with wrong sizes for k, v and down_proj",
    "0.16 down_proj": "with down_proj's input divided by TP twice, as in TensorRT-LLM 0.16",
    "0.16 attention": "with k and v taken as hidden x hidden, as in TensorRT-LLM 0.16",
    "rank 0": "with every rank given rank 0's slice",
}


@dataclass(frozen=True)
class Suspect:
    cause: str
    summary: str
    fault: Fault = NO_FAULT
    rewrite: Callable[[Continuation], Continuation] | None = None
    """For faults in what the runtime was given, not in how it computes."""


NOT_APPLIED = Suspect(
    "adapter_not_applied",
    "The adapter is not applied: these are the base model's answers.",
    rewrite=partial(replace, adapter=None),
)
NOT_MERGED = Suspect(
    "adapter_not_applied", "The merged adapter is not in the weights.", Fault(unmerged=True)
)


def prompt_suspects(bos_id: int | None) -> Iterator[Suspect]:
    """For a runtime that reports the right ids and then computes with others."""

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


def setting_suspect(fault: Fault) -> Suspect:
    if fault.window_lost:
        return Suspect("window_lost", "The model's sliding attention window got lost.", fault)
    return Suspect("rope_lost", f"The model's RoPE {fault.rope} got lost.", fault)


def swap_suspects(names: Sequence[str]) -> list[Suspect]:
    return [
        Suspect(
            "wrong_adapter",
            f"Requests that did not ask for it are answered with the adapter '{name}'.",
            rewrite=partial(replace, adapter=name),
        )
        for name in names
    ]


def slicing_suspects(tp_size: int) -> list[Suspect]:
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
    return [
        Suspect("adapter_module_lost", f"The adapter is lost in {name}.", Fault(lost_module=name))
        for name in sorted({name for shape in shapes for name in shape.modules})
    ]


def layer_suspects(shapes: Sequence[AdapterShape]) -> list[Suspect]:
    return [
        Suspect("adapter_layer_lost", f"The adapter is lost in layer {n}.", Fault(lost_layer=n))
        for n in sorted({number for shape in shapes for number in shape.layers})
    ]


def scale_suspect(scale: float) -> Suspect:
    summary = f"The adapter is applied at about {scale:.2g} times its scale."
    return Suspect("adapter_scale", summary, Fault(scale=scale))
