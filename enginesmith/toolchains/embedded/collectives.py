"""Talk between ranks, over Gloo on loopback. Unlike NCCL, it lets ranks share a GPU."""

import os
from datetime import timedelta
from pathlib import Path

import torch
from torch import Tensor, distributed

from enginesmith.toolchains.embedded.config import Shape

_PATIENCE = timedelta(days=1)  # the owner keeps the time


class Collectives:
    def __init__(self, shape: Shape, rank: int, scratch: Path) -> None:
        self._rank, self._tp_size = rank, shape.tp_size
        stage = rank // shape.tp_size
        self.is_first_stage, self.is_last_stage = stage == 0, stage == shape.pp_size - 1
        self._stage_ranks = range(stage * shape.tp_size, (stage + 1) * shape.tp_size)
        if shape.world_size > 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            store = distributed.FileStore(str(scratch / "rendezvous"), shape.world_size)
            distributed.init_process_group(
                "gloo", store=store, rank=rank, world_size=shape.world_size, timeout=_PATIENCE
            )

    def all_reduce(self, term: Tensor) -> Tensor:
        """The sum over the stage's ranks, taken in float32 and in one order on all of them.

        Each sends its term straight to the others. Gloo's ring would take 2(n - 1) hops in a row,
        and for the few kilobytes of a decoding step the hops are the whole cost.
        """
        if self._tp_size == 1:
            return term
        terms = torch.empty(self._tp_size, *term.shape, dtype=term.dtype)
        own = terms[self._rank % self._tp_size].copy_(term)
        others = [rank for rank in self._stage_ranks if rank != self._rank]
        transfers = [distributed.irecv(terms[rank % self._tp_size], rank) for rank in others]
        transfers += [distributed.isend(own, rank) for rank in others]
        for transfer in transfers:
            assert transfer is not None
            transfer.wait()
        return terms.to(term.device).sum(0, dtype=torch.float32).to(term.dtype)

    def send(self, x: Tensor) -> None:
        """To the same position in the next pipeline stage."""
        distributed.send(x.cpu(), self._rank + self._tp_size)

    def receive(self, into: Tensor) -> Tensor:
        buffer = into.cpu()
        distributed.recv(buffer, self._rank - self._tp_size)
        return buffer.to(into.device)
