"""The shape and arithmetic of a model, as read from its config."""

from typing import Any, Literal

from enginesmith.values import Value

Family = Literal["llama", "mistral", "qwen2", "qwen3"]


class ModelSpec(Value):
    architecture: str
    family: Family | None
    """None for an architecture that only TensorRT-LLM's own converter knows."""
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
    sliding_window: int | None = None
    """Of every layer. None where it is no shorter than the context."""
    qkv_bias: bool = False
    dense_bias: bool = False
    mlp_bias: bool = False
    num_experts: int = 0

    @property
    def parameter_count(self) -> int:
        """Of the matrices alone, assuming a gated MLP; good enough for estimates."""
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_size
        mlp = 3 * self.intermediate_size * max(1, self.num_experts)
        embeddings = self.vocab_size * (1 if self.tied_embeddings else 2)
        return self.hidden_size * (self.num_layers * (attention + mlp) + embeddings)
