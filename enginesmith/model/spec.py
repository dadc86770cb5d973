"""The shape and arithmetic of a model, as read from its config."""

from typing import Any

from enginesmith.model.families import PROJECTIONS
from enginesmith.values import Value


class ModelSpec(Value):
    """What planning, converting and estimating need to know of a model."""

    architecture: str
    family: str | None
    """A key of `FAMILIES`. None where only TensorRT-LLM's own converter knows the model."""
    source_dtype: str | None
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    vocab_size: int
    max_positions: int
    tied_embeddings: bool = False
    activation: str = "silu"
    norm_epsilon: float = 1e-5
    rope_base: float = 10000
    rope_scaling: dict[str, Any] | None = None
    layer_windows: tuple[int | None, ...] = ()
    """Each layer's attention window, or None for the whole context. Empty if no layer has one."""
    qkv_bias: bool = False
    dense_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    gated_mlp: bool = True
    num_experts: int = 0
    expert_size: int = 0
    """The inner width of one expert, where that is not `intermediate_size`."""
    shared_expert_size: int = 0
    """The inner width of the experts that every token passes through, together."""
    dense_layers: int = 0
    """In a model with experts, the layers that have a plain MLP instead."""
    projections: tuple[str, ...] = PROJECTIONS
    """The modules of a layer for which an adapter can be packed."""
    other_modules: tuple[str, ...] = ()
    """Further linear modules of a layer, such as fused ones, for which it cannot."""

    @property
    def sliding_window(self) -> int | None:
        """The attention window, if every layer has the same one."""
        return self.layer_windows[0] if len(set(self.layer_windows)) == 1 else None

    @property
    def original_max_positions(self) -> int | None:
        """The context that the model had before RoPE scaling lengthened it; None if unscaled."""
        if not self.rope_scaling:
            return None
        return int(self.rope_scaling.get("original_max_position_embeddings") or self.max_positions)

    @property
    def parameter_count(self) -> int:
        """The weights in the model's matrices, which are all but a small part of them."""
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_size * self.num_layers
        dense = self.dense_layers if self.num_experts else self.num_layers
        experts = self.num_experts * (self.expert_size or self.intermediate_size)
        widths = dense * self.intermediate_size
        widths += (self.num_layers - dense) * (experts + self.shared_expert_size)
        embeddings = self.vocab_size * (1 if self.tied_embeddings else 2)
        return self.hidden_size * (attention + (3 if self.gated_mlp else 2) * widths + embeddings)
