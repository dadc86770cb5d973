"""One rank's pass through its layers."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from enginesmith.errors import StageError
from enginesmith.toolchains.embedded.blocks import Attention, Mlp, Projection, linear, rms_norm
from enginesmith.toolchains.embedded.collectives import Collectives
from enginesmith.toolchains.embedded.config import BLOCKS, Shape
from enginesmith.toolchains.embedded.messages import Row, Scores
from enginesmith.toolchains.embedded.rope import amplitude, inverse_frequencies, rotation
from enginesmith.toolchains.embedded.weights import RankWeights

Block = Callable[..., Sequence[Tensor]]


def eager_blocks(shape: Shape) -> list[Block]:
    return [
        Attention(shape.rank_heads, shape.rank_kv_heads, shape.norm_epsilon, shape.qk_norm),
        Mlp(shape.norm_epsilon),
    ]


def compiled_blocks(folder: Path, device: torch.device) -> list[Block]:
    def load(name: str) -> Block:
        # The public loader first imports the whole compiler, which takes seconds in every rank.
        index = -1 if device.type == "cpu" else device.index
        path = str(folder / f"{name}.pt2")
        try:
            loader = torch._C._aoti.AOTIModelPackageLoader(path, "model", False, 1, index)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise StageError(f"Cannot load {path}: {reason}. Fetch or build it again.") from None
        return lambda *inputs: loader.run(
            [tensor for x in inputs for tensor in (x if isinstance(x, Projection) else [x])]
        )

    return [load(name) for name in BLOCKS]


class Shard:
    def __init__(
        self,
        shape: Shape,
        weights: RankWeights,
        blocks: list[Block],
        peers: Collectives,
        device: torch.device,
    ) -> None:
        self._shape, self._weights, self._peers, self._device = shape, weights, peers, device
        self._attention, self._mlp = blocks
        self._frequencies = inverse_frequencies(shape).to(device)
        empty = torch.zeros(0, 2 * shape.rank_kv_heads, shape.head_size, device=device)
        self._cache = [empty] * shape.rank_layers
        # Whose token each entry of the cache is, and where in that sequence.
        self._sequences = self._positions = self._integers([])

    def step(self, rows: list[Row]) -> list[Scores]:
        """Scores from the last pipeline stage; nothing from the others."""
        weights, peers = self._weights, self._peers
        weights.select_adapters({row.adapter for row in rows})
        tokens = self._integers([token for row in rows for token in row.tokens])
        adapter = self._integers([row.adapter for row in rows for _ in row.tokens])
        positions, visible = self._place(rows)
        cos, sin = rotation(positions, self._frequencies, amplitude(self._shape))
        x = weights.embedding[tokens] if peers.is_first_stage else peers.receive().to(self._device)
        for index, layer in enumerate(weights.layers):
            projections = layer.projections
            term, self._cache[index] = self._attention(
                x,
                adapter,
                layer.attention_norm,
                projections["qkv"],
                layer.qkv_bias,
                layer.head_norm,
                projections["dense"],
                cos,
                sin,
                self._cache[index],
                visible[weights.windows[index]],
            )
            x = x + (peers.all_reduce(term) + layer.dense_bias)
            [term] = self._mlp(
                x,
                adapter,
                layer.mlp_norm,
                projections["gate_up"],
                layer.gate_up_bias,
                projections["down"],
            )
            x = x + (peers.all_reduce(term) + layer.down_bias)
        if peers.is_last_stage:
            return self._score(x, rows)
        peers.send(x)
        return []

    def _place(self, rows: list[Row]) -> tuple[Tensor, dict[int | None, Tensor]]:
        """Free old tokens. Returns the new ones' positions and, by window, what each may see."""
        kept = torch.isin(self._sequences, self._integers([row.sequence for row in rows]))
        if not kept.all():
            self._cache = [layer[kept] for layer in self._cache]
        sequences = self._integers([row.sequence for row in rows for _ in row.tokens])
        positions = self._integers([row.start + i for row in rows for i in range(len(row.tokens))])
        self._sequences = torch.cat([self._sequences[kept], sequences])
        self._positions = torch.cat([self._positions[kept], positions])
        distance = positions[:, None] - self._positions
        visible = (sequences[:, None] == self._sequences) & (distance >= 0)
        return positions, {
            window: visible & (distance < window) if window else visible
            for window in set(self._weights.windows)
        }

    def _score(self, x: Tensor, rows: list[Row]) -> list[Scores]:
        weights = self._weights
        states = x.split([len(row.tokens) for row in rows])
        needed = [state[len(state) - row.scored :] for state, row in zip(states, rows, strict=True)]
        normed = rms_norm(torch.cat(needed), weights.final_norm, self._shape.norm_epsilon)
        every_logit = linear(normed.to(weights.head.dtype), weights.head).float()
        scores = []
        for row, state, logits in zip(
            rows, states, every_logit.split([row.scored for row in rows]), strict=True
        ):
            best, ids = logits.topk(min(row.candidates, len(weights.head)))
            finite = bool(state.isfinite().all() & logits.isfinite().all())
            found = (ids + weights.first_token, best, logits.logsumexp(dim=1))
            scores.append(Scores(finite, *(each.tolist() for each in found)))
        return scores

    def _integers(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)
