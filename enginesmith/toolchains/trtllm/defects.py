"""Known defects of TensorRT-LLM's versions: builds that succeed and then answer wrongly."""

from collections.abc import Collection

from enginesmith.lora.modules import BY_NAME
from enginesmith.model.spec import ModelSpec
from enginesmith.toolchains.flags.table import NEWEST, Series
from enginesmith.toolchains.interface import EngineRequest


def modules_at_risk(
    model: ModelSpec, tp_size: int, modules: Collection[str], series: Series
) -> dict[str, str]:
    """Which of these LoRA modules the runtimes of a version read wrongly, and why."""
    is_split = tp_size > 1
    odd_queries = model.num_heads * model.head_size != model.hidden_size
    odd_keys = model.num_kv_heads * model.head_size != model.hidden_size
    # Unsplit, a narrow k or v is still read correctly if another module makes the rows long enough.
    short_rows = odd_queries or set(modules) <= {"attn_k", "attn_v"}
    wrong_size = "the C++ runtime takes the hidden size for the attention's width"
    rules = [
        (series < (0, 17) and odd_queries, ["attn_q"], wrong_size),
        (
            series < (0, 17) and odd_keys and (is_split or short_rows),
            ["attn_k", "attn_v"],
            wrong_size,
        ),
        (odd_queries, ["attn_dense"], wrong_size),
        (
            series < (1, 2) and is_split,
            ["mlp_4h_to_h"],
            "the C++ runtime divides its input by TP twice"
            + (" in 0.16, and the first fixed version is unknown" if series > (0, 16) else ""),
        ),
        (
            series < (1, 2) and is_split,
            ["attn_qkv", "mlp_gate_up"],
            "fused modules are split wrongly",
        ),
        (
            model.num_kv_heads < tp_size,
            ["attn_k", "attn_v"],
            f"no runtime copies an adapter's {model.num_kv_heads} KV heads to {tp_size} ranks",
        ),
    ]
    return {
        module: why
        for applies, affected, why in rules
        for module in affected
        if applies and module in modules
    }


def lora_warnings(request: EngineRequest, reserved: Collection[str], series: Series) -> list[str]:
    """Return warnings of the LoRA modules that this version may read wrongly."""
    model, name = request.model, "TensorRT-LLM {}.{}".format(*series)
    modules = {*reserved, *(request.lora.modules if request.lora else ())}
    at_risk = modules_at_risk(model, request.tp_size, modules, series)
    return [_lora_warning(request, at_risk, name)] if at_risk else []


def _lora_warning(request: EngineRequest, at_risk: dict[str, str], version: str) -> str:
    by_cause: dict[str, list[str]] = {}
    for module, why in at_risk.items():
        in_peft = f" ({BY_NAME[module].peft_name})" if module in BY_NAME else ""
        by_cause.setdefault(why, []).append(module + in_peft)
    ways_out = ["give the adapter `merge: true`"]
    if not modules_at_risk(request.model, request.tp_size, at_risk, NEWEST):
        ways_out.insert(0, "use version 1.2")
    if request.tp_size > 1 and not modules_at_risk(request.model, 1, at_risk, NEWEST):
        ways_out.append("lower tp_size")
    return (
        f"{version} may give wrong answers with these adapters at TP {request.tp_size}, and "
        "validation then blocks the release. At risk: "
        + "; ".join(f"{' and '.join(names)}, because {why}" for why, names in by_cause.items())
        + f". To avoid it, {', or '.join(ways_out)}."
    )
