"""One rank's weights and adapters, in the form that the blocks take."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from enginesmith.errors import StageError
from enginesmith.toolchains.embedded.blocks import Projection, weight_dtype
from enginesmith.toolchains.embedded.config import Shape
from enginesmith.toolchains.embedded.messages import NO_ADAPTER, LoadAdapter

_ALIGNMENT = 8  # of stacked LoRA ranks: GPUs multiply aligned matrices much faster


@dataclass
class Layer:
    attention_norm: Tensor
    qkv_bias: Tensor
    head_norm: Tensor
    """One row for each query head, then for each key head."""
    dense_bias: Tensor
    mlp_norm: Tensor
    gate_up_bias: Tensor
    down_bias: Tensor
    projections: dict[str, Projection]


class RankWeights:
    def __init__(
        self, folder: Path, shape: Shape, rank: int, device: torch.device, compiled: bool
    ) -> None:
        self._least_rank = _ALIGNMENT if compiled else 0  # compiled blocks take no empty matrix
        self._shape, self._device, self._path = shape, device, folder / f"rank{rank}.safetensors"
        self._dtype: torch.dtype = getattr(torch, shape.dtype)
        self._wide = weight_dtype(self._dtype, device)
        try:
            self._stored = load_file(self._path)
        except (OSError, SafetensorError) as error:
            raise StageError(f"Cannot load {self._path}: {error}. Fetch it again.") from None
        stage, hidden = rank // shape.tp_size, shape.hidden_size
        if stage == 0:
            self.embedding = self._take(
                "transformer.vocab_embedding.weight", shape.vocab_size, hidden
            )
        if stage == shape.pp_size - 1:
            self.final_norm = self._take("transformer.ln_f.weight", hidden)
            rows = -(-shape.vocab_size // shape.tp_size)
            self.first_token = rows * (rank % shape.tp_size)
            unpadded = max(0, shape.vocab_size - self.first_token)
            self.head = self._take("lm_head.weight", rows, hidden)[:unpadded].to(self._wide)
        self.layers = [self._layer(f"transformer.layers.{i}.") for i in range(shape.rank_layers)]
        self.windows = shape.windows[stage * shape.rank_layers :][: shape.rank_layers]
        if unused := [
            name for name in self._stored if name.startswith(("transformer.", "lm_head"))
        ]:
            raise StageError(
                f"{self._path} holds {unused[0]}, which the torch toolchain cannot run."
            )
        self._adapters: dict[int, dict[tuple[int, str], list[tuple[Tensor, Tensor]]]] = {}
        self._stacked: frozenset[int] = frozenset()

    def load_adapter(self, order: LoadAdapter) -> None:
        shape = self._shape
        q, kv = shape.rank_heads * shape.head_size, shape.rank_kv_heads * shape.head_size
        first_row = {
            "attn_q": ("qkv", 0),
            "attn_k": ("qkv", q),
            "attn_v": ("qkv", q + kv),
            "attn_dense": ("dense", 0),
            "mlp_h_to_4h": ("gate_up", 0),
            "mlp_gate": ("gate_up", shape.rank_intermediate_size),
            "mlp_4h_to_h": ("down", 0),
        }
        pairs = self._adapters[order.adapter] = {}
        for layer, module, rank, *matrices in order.pieces:
            a, b = (torch.frombuffer(bytearray(raw), dtype=torch.float32) for raw in matrices)
            (name, start), b = first_row[module], b.view(-1, rank)
            weight = self.layers[layer].projections[name].weight
            padded = weight.new_zeros(len(weight), rank)
            padded[start : start + len(b)] = b
            pairs.setdefault((layer, name), []).append((a.view(rank, -1).to(weight), padded))

    def drop_adapter(self, adapter: int) -> None:
        del self._adapters[adapter]

    def select_adapters(self, adapters: Collection[int]) -> None:
        """Stack the adapters of a batch into every projection."""
        wanted = frozenset(adapters) - {NO_ADAPTER}
        if wanted == self._stacked:
            return
        self._stacked = wanted
        for index, layer in enumerate(self.layers):
            for name, projection in layer.projections.items():
                pairs = [
                    (adapter, a, b)
                    for adapter in sorted(wanted)
                    for a, b in self._adapters[adapter].get((index, name), ())
                ]
                layer.projections[name] = _stack(projection.weight, pairs, self._least_rank)

    def _layer(self, prefix: str) -> Layer:
        shape, hidden, size = self._shape, self._shape.hidden_size, self._shape.head_size
        heads, kv_heads, inner = shape.rank_heads, shape.rank_kv_heads, shape.rank_intermediate_size
        qkv_rows = (heads + 2 * kv_heads) * size

        def take(name: str, *sizes: int) -> Tensor:
            return self._take(prefix + name, *sizes)

        def bias(name: str, rows: int) -> Tensor:
            if prefix + name in self._stored:
                return take(name, rows)
            return torch.zeros(rows, dtype=self._dtype, device=self._device)

        gate_up = [self._matrix(f"{prefix}mlp.{name}", inner, hidden) for name in ("fc", "gate")]
        matrices = {
            "qkv": self._matrix(f"{prefix}attention.qkv", qkv_rows, hidden),
            "dense": self._matrix(f"{prefix}attention.dense", hidden, heads * size),
            "gate_up": torch.cat(gate_up),
            "down": self._matrix(f"{prefix}mlp.proj", hidden, inner),
        }
        head_norm = torch.ones(heads + kv_heads, size, dtype=self._dtype, device=self._device)
        if shape.qk_norm:
            head_norm[:heads] = take("attention.q_layernorm.weight", size)
            head_norm[heads:] = take("attention.k_layernorm.weight", size)
        return Layer(
            attention_norm=take("input_layernorm.weight", hidden),
            qkv_bias=bias("attention.qkv.bias", qkv_rows),
            head_norm=head_norm,
            dense_bias=bias("attention.dense.bias", hidden),
            mlp_norm=take("post_layernorm.weight", hidden),
            gate_up_bias=torch.cat([bias(f"mlp.{name}.bias", inner) for name in ("fc", "gate")]),
            down_bias=bias("mlp.proj.bias", hidden),
            projections={
                name: _stack(matrix.to(self._wide), [], self._least_rank)
                for name, matrix in matrices.items()
            },
        )

    def _matrix(self, module: str, rows: int, columns: int) -> Tensor:
        """Quantized weights are scaled back once, so the same blocks serve every engine."""
        if (bits := self._shape.weight_bits) is None:
            return self._take(f"{module}.weight", rows, columns)
        integers = self._take(f"{module}.weight", -(-rows * bits // 8), columns, dtype=torch.int8)
        if bits == 4:
            integers = torch.stack([(integers << 4) >> 4, integers >> 4], 1).flatten(0, 1)[:rows]
        scales = self._take(f"{module}.per_channel_scale", rows)
        return (integers * scales.float()[:, None]).to(self._dtype)

    def _take(self, name: str, *sizes: int, dtype: torch.dtype | None = None) -> Tensor:
        """Compiled code trusts its inputs' sizes, so nothing reaches it unchecked."""
        tensor, dtype = self._stored.pop(name, None), dtype or self._dtype
        if tensor is None or tensor.shape != sizes or tensor.dtype != dtype:
            found = "missing" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
            raise StageError(
                f"{self._path}: {name} is {found}, but config.json calls for {dtype} "
                f"{list(sizes)}. Convert the model again."
            )
        return tensor.to(self._device)


def _stack(weight: Tensor, pairs: list[tuple[int, Tensor, Tensor]], least_rank: int) -> Projection:
    outputs, inputs = weight.shape
    rank = sum(len(a) for _, a, _ in pairs)
    spare = -rank % _ALIGNMENT if rank else least_rank
    pairs = [
        *pairs,
        (NO_ADAPTER, weight.new_zeros(spare, inputs), weight.new_zeros(outputs, spare)),
    ]
    owners = [owner for owner, a, _ in pairs for _ in range(len(a))]
    return Projection(
        weight,
        torch.cat([a for _, a, _ in pairs]),
        torch.cat([b for _, _, b in pairs], 1),
        torch.tensor(owners, dtype=torch.int64, device=weight.device),
    )
