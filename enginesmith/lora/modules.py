"""The modules that an adapter can change, by TensorRT-LLM's names and by PEFT's."""

from dataclasses import dataclass

from enginesmith.model.names import PEFT_PREFIX
from enginesmith.model.spec import ModelSpec


@dataclass(frozen=True)
class Module:
    id: int
    name: str
    path: str
    """Within a Hugging Face decoder layer."""
    splits_input: bool = False
    """Across TP ranks, A is cut by columns and B stays whole. Otherwise B is cut by rows."""

    @property
    def peft_name(self) -> str:
        return self.path.rpartition(".")[2]

    def shape(self, model: ModelSpec) -> tuple[int, int]:
        """Outputs and inputs, before any split."""
        hidden, inner = model.hidden_size, model.intermediate_size
        q, kv = model.num_heads * model.head_size, model.num_kv_heads * model.head_size
        return {
            "embed_tokens": (model.vocab_size, hidden),  # as stored, a row for each token
            "lm_head": (model.vocab_size, hidden),
            "q_proj": (q, hidden),
            "k_proj": (kv, hidden),
            "v_proj": (kv, hidden),
            "o_proj": (hidden, q),
            "gate_proj": (inner, hidden),
            "up_proj": (inner, hidden),
            "down_proj": (hidden, inner),
        }[self.peft_name]


MODULES = (
    Module(1, "attn_q", "self_attn.q_proj"),
    Module(2, "attn_k", "self_attn.k_proj"),
    Module(3, "attn_v", "self_attn.v_proj"),
    Module(4, "attn_dense", "self_attn.o_proj", splits_input=True),
    Module(5, "mlp_h_to_4h", "mlp.gate_proj"),
    Module(6, "mlp_4h_to_h", "mlp.down_proj", splits_input=True),
    Module(7, "mlp_gate", "mlp.up_proj"),  # not gate_proj
)
# TensorRT-LLM has no id for these two, so an adapter that changes them can only be merged.
EMBEDDING = Module(-1, "embed_tokens", "model.embed_tokens")
HEAD = Module(-1, "lm_head", "lm_head")
BY_ID = {module.id: module for module in MODULES}
BY_NAME = {module.name: module for module in MODULES}


def layer_path(layer: int, module: Module) -> str:
    """A module's path in the whole model. The embeddings and the head are in no layer."""
    return module.path if module in (EMBEDDING, HEAD) else f"model.layers.{layer}.{module.path}"


def peft_keys(layer: int, module: Module) -> tuple[str, str]:
    """The names of A and B in a saved adapter."""
    prefix = PEFT_PREFIX + layer_path(layer, module)
    if module == EMBEDDING:
        return f"{prefix}.lora_embedding_A", f"{prefix}.lora_embedding_B"
    return f"{prefix}.lora_A.weight", f"{prefix}.lora_B.weight"
