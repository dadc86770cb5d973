"""trtllm-build. A rank's engine is a stamp of the version and GPU, then its checkpoint file."""

import argparse
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import standin

_SIZES = ("max_batch_size", "max_input_len", "max_beam_width", "max_draft_len", "opt_num_tokens")
_QKV = ["attn_q", "attn_k", "attn_v"]


def parse_arguments():
    tables = json.loads(Path(__file__).with_name("flags.json").read_text())
    parser = argparse.ArgumentParser("trtllm-build", allow_abbrev=False)
    for name, flag in tables["0.16" if standin.IS_OLD else "1.2"].items():
        if (change := standin.SETTINGS["flag_changes"].get(name, {})) is None:
            continue
        flag |= change
        options = {"action": "store_true"}
        if flag["type"] != "bool":
            options = {field: flag.get(field) for field in ("default", "choices", "nargs")}
            options["type"] = int if flag["type"] == "int" else str
        parser.add_argument(*(f"--{n}" for n in (name, *flag.get("aliases", ()))), **options)
    return parser


def resolve_sizes(args, model):
    sizes = {name: getattr(args, name) for name in _SIZES}
    length = args.max_seq_len or model["max_position_embeddings"]
    sizes["max_input_len"] = min(args.max_input_len, length)
    tokens = args.max_batch_size * length
    if args.remove_input_padding == "enable":
        if args.opt_num_tokens is None and args.multiple_profiles != "enable":
            sizes["opt_num_tokens"] = min(
                args.max_batch_size * args.max_beam_width, args.max_num_tokens
            )
        tokens = min(tokens, args.max_num_tokens)
        if args.context_fmha == "enable":
            tokens = max(tokens, args.tokens_per_block)
        else:
            tokens = max(tokens, sizes["max_input_len"])
        if sizes["opt_num_tokens"] is not None:
            sizes["opt_num_tokens"] = min(sizes["opt_num_tokens"], tokens)
    if args.speculative_decoding_mode:
        length += args.max_draft_len
        tokens = max(tokens, args.max_batch_size * (args.max_draft_len + 1))
    return sizes | {"max_seq_len": length, "max_num_tokens": tokens}


def lora_config(args):
    if args.lora_plugin == "disable":
        return {"lora_dir": [], "lora_target_modules": [], "max_lora_rank": 64}
    from tensorrt_llm._lora import MODULES

    baked = []
    for number, folder in enumerate(args.lora_dir or ()):
        baked.append(f"lora/{number}")
        shutil.copytree(folder, Path(args.output_dir, baked[-1]))
    modules = args.lora_target_modules
    if not modules and baked:
        first = json.loads(Path(args.lora_dir[0], "adapter_config.json").read_text())
        modules = [MODULES[name] for name in first["target_modules"]]
    assert modules, "lora_target_modules is empty."
    for trio in (_QKV, [f"cross_{module}" for module in _QKV]):
        if set(modules) & set(trio):
            modules += [module for module in trio if module not in modules]
    return {"lora_dir": baked, "lora_target_modules": modules, "max_lora_rank": args.max_lora_rank}


def engine_config(args):
    model = json.loads(Path(args.checkpoint_dir, "config.json").read_text())
    model["logits_dtype"] = args.logits_dtype or model["logits_dtype"]
    assert not (args.gather_context_logits and args.max_draft_len), "context logits with a draft"
    assert not (args.multiple_profiles == "enable" and args.opt_num_tokens), "profiles with opt"
    for plugin in (args.gpt_attention_plugin, args.gemm_plugin, args.lora_plugin):
        assert plugin in (None, "auto", "disable", "fp8", model["dtype"]), "no supported formats"
    plugins = {
        name: {"enable": True, "disable": None if name.endswith("plugin") else False}.get(
            value, value
        )
        for name, value in vars(args).items()
        if name.endswith(("plugin", "fmha", "padding", "per_block"))
    }
    kv_cache = args.kv_cache_type or ("continuous" if args.paged_kv_cache == "disable" else "paged")
    recorded = ("gather_context_logits", "gather_generation_logits", "input_timing_cache")
    build = {name: getattr(args, name) for name in (*recorded, "output_timing_cache")} | {
        "kv_cache_type": kv_cache.upper(),
        "speculative_decoding_mode": 2 if args.speculative_decoding_mode else 1,
        "lora_config": lora_config(args),
        "plugin_config": plugins | {"paged_kv_cache": kv_cache == "paged"},
    }
    return {
        "version": standin.VERSION,
        "pretrained_config": model,
        "build_config": build | resolve_sizes(args, model),
    }


def main():
    args = parse_arguments().parse_args()
    board, _, sm = standin.gpus()[0]
    cache = args.input_timing_cache and Path(args.input_timing_cache)
    cached = cache.read_text() if cache and cache.exists() else None
    standin.record(
        "build", arguments=sys.argv[1:], timing_cache=cached, environment=dict(os.environ)
    )
    if cached not in (None, board):
        sys.exit("[TRT] [E] Error Code 4: Timing cache header mismatch: incoming ITimingCache")
    out = Path(args.output_dir)
    out.mkdir(parents=True, exist_ok=True)
    config = engine_config(args)
    (out / "config.json").write_text(json.dumps(config))
    for rank in range(config["pretrained_config"]["mapping"]["world_size"]):
        print(f"[TRT] [I] Global timing cache in use. Building rank {rank}")
        if standin.has_fault("killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        if standin.has_fault("gpu full"):
            sys.exit("[TRT] [E] Error Code 2: OutOfMemory (Requested size was 85899345920 bytes.)")
        if rank == 1 and standin.has_fault("rank lost"):
            continue
        weights = Path(args.checkpoint_dir, f"rank{rank}.safetensors").read_bytes()
        stamp = json.dumps([standin.VERSION, sm]).encode()
        (out / f"rank{rank}.engine").write_bytes(stamp + b"\n" + weights)
    Path(args.output_timing_cache).write_text(board)


if __name__ == "__main__":
    main()
