"""Talk between the ranks, which are forks of one process: shared memory and pipes.

Unlike NCCL this lets ranks share a GPU, and unlike Gloo it never spins, which matters where
there are fewer cores than ranks. A rank may wait here forever; its owner keeps the time.
"""

import mmap
import multiprocessing
import os
from functools import lru_cache

import torch
from torch import Tensor

from enginesmith.toolchains.embedded.config import Shape

_SLOT_BYTES = 4 << 20
_KEPT_VIEWS = 4


class Wiring:
    """Made before the fork, so that every rank inherits it."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.slots = mmap.mmap(-1, 2 * shape.world_size * _SLOT_BYTES)
        self.doorbells = [os.pipe() for _ in range(shape.world_size)]
        self.inboxes = [multiprocessing.Pipe(duplex=False) for _ in range(shape.world_size)]


class Collectives:
    def __init__(self, wiring: Wiring, rank: int) -> None:
        shape = wiring.shape
        self._wiring, self._rank, self._tp_size = wiring, rank, shape.tp_size
        self._dtype: torch.dtype = getattr(torch, shape.dtype)
        stage, self._position = divmod(rank, shape.tp_size)
        self.is_first_stage, self.is_last_stage = stage == 0, stage == shape.pp_size - 1
        first = rank - self._position
        self._peers = [peer for peer in range(first, first + shape.tp_size) if peer != rank]
        # Two sets of slots, used in turn: a fast rank fills one while a slow one reads the other.
        slots = torch.frombuffer(wiring.slots, dtype=self._dtype)
        self._slots = list(slots.view(shape.pp_size, 2, shape.tp_size, -1)[stage])
        self._turn = 0
        self._views = lru_cache(_KEPT_VIEWS)(self._view_slots)  # making them costs as much as a sum

    def all_reduce(self, term: Tensor) -> Tensor:
        """The sum over the stage's ranks, taken in float32 and in the same order on each."""
        if not self._peers:
            return term
        room = self._slots[0].shape[1]
        if term.numel() > room:
            return torch.cat([*map(self.all_reduce, term.flatten().split(room))]).view_as(term)
        self._turn ^= 1
        own, terms = self._views(self._turn, term.shape)
        own.copy_(term)
        self._meet_peers()
        return terms.to(term.device).sum(0, dtype=torch.float32).to(term.dtype)

    def send(self, x: Tensor) -> None:
        """To the same position in the next pipeline stage."""
        _, inbox = self._wiring.inboxes[self._rank + self._tp_size]
        inbox.send_bytes(x.flatten().cpu().view(torch.uint8).numpy().data)

    def receive(self) -> Tensor:
        inbox, _ = self._wiring.inboxes[self._rank]
        x = torch.frombuffer(bytearray(inbox.recv_bytes()), dtype=self._dtype)
        return x.view(-1, self._wiring.shape.hidden_size)

    def _view_slots(self, turn: int, shape: torch.Size) -> tuple[Tensor, Tensor]:
        """Return this rank's slot and every rank's, for terms of one shape."""
        terms = self._slots[turn][:, : shape.numel()].unflatten(1, shape)
        return terms[self._position], terms

    def _meet_peers(self) -> None:
        for peer in self._peers:
            os.write(self._wiring.doorbells[peer][1], b".")
        missing = len(self._peers)
        while missing:
            missing -= len(os.read(self._wiring.doorbells[self._rank][0], missing))
