"""The torch toolchain and the gate on a GPU: a seeded Llama at TP 2 with a LoRA adapter.

Each dtype must pass the gate when healthy and fail it, rightly named, with the adapter mis-sliced.
"""

import argparse
import json
import logging
import os
import random
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks.measure import hardware
from enginesmith.engine.runtime import Bundle, Request
from enginesmith.gate.run import GateJob, run_gate
from enginesmith.gate.settings import GateSettings
from enginesmith.lora import convert_adapter
from enginesmith.machine import local_gpus
from enginesmith.model.config import read_model
from enginesmith.runtimes import load_runtime
from enginesmith.toolchains import load_toolchain
from enginesmith.toolchains.interface import BuildJob, EngineRequest
from enginesmith.toolchains.settings import ToolchainSettings
from tests.drills.faults import Faulty, sliced_as_0_16
from tests.support.engines import capacity_for, convert
from tests.support.environment import SAFE_ENVIRONMENT
from tests.support.models import write_adapter

SHAPES = {
    "llama-3.2-3b": {
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 28,
        "num_attention_heads": 24,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
    "llama-3.1-8b": {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "tie_word_embeddings": False,
    },
    "qwen-2.5-14b": {
        "hidden_size": 5120,
        "intermediate_size": 13824,
        "num_hidden_layers": 48,
        "num_attention_heads": 40,
        "num_key_value_heads": 8,
        "vocab_size": 152064,
        "tie_word_embeddings": False,
    },
    "tiny": {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "vocab_size": 260,
    },
}
LLAMA_3_2 = {
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
FLAGS = {"max_batch_size": 8, "max_seq_len": 4096}
LOGIT_SPREAD = 3  # about a trained model's, so that near-ties are about as common


def write_seeded_model(folder, shape, device):
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    spread = SHAPES[shape]["hidden_size"] ** -0.5
    config = LlamaConfig(**LLAMA_3_2 | SHAPES[shape], initializer_range=spread)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.model.norm.weight.data.fill_(LOGIT_SPREAD)
    model.save_pretrained(folder)
    del model
    torch.cuda.empty_cache()
    return folder


class Figures(dict):
    """Logs each as it comes, so that a run that is cut short still tells something."""

    def __setitem__(self, name, figure):
        logging.info("%s: %s", name, figure)
        super().__setitem__(name, figure)


@contextmanager
def timed(figures, name):
    started = time.perf_counter()
    yield
    figures[name] = f"{time.perf_counter() - started:.1f} s"


def build(root, toolchain, model, adapter, dtype, figures):
    spec, bundle = read_model(model), Bundle(root / "bundle")
    lora = capacity_for([adapter], spec)
    request = EngineRequest(model=spec, dtype=dtype, tp_size=2, flags=FLAGS, lora=lora)
    with timed(figures, "Convert"):
        convert(root / "checkpoint", model, request)
    packed = bundle.root / "adapters" / adapter.name
    packed.mkdir(parents=True)
    convert_adapter(adapter, packed, model=spec, dtype=dtype)
    folders = (root / "checkpoint", bundle.engine_dir, root, root / "timing.cache")
    with timed(figures, "Build, cold"):
        toolchain.build(BuildJob(request, toolchain.plan(request), *folders, fresh=True))
    return bundle


def tokens_per_second(runtime, bundle, workdir):
    """Eight requests of 128 tokens in and 64 out, half with the adapter, after one warm-up."""
    [adapter], draw = bundle.adapters, random.Random(0)
    batch = [
        Request(
            id=str(index),
            prompt_ids=draw.choices(range(bundle.engine.vocab_size), k=128),
            max_new_tokens=64,
            adapter=adapter if index % 2 else None,
        )
        for index in range(8)
    ]
    recording = runtime.run(bundle, [batch, batch], workdir, 600)
    if recording.failure:
        sys.exit(f"{runtime.name}: {recording.failure}\n{recording.log}")
    answers = recording.answers[len(batch) :]
    return sum(len(a.output_ids) for a in answers) / max(a.seconds for a in answers)


def regrets(runtime_report):
    """Of the group of checks with the worst token."""
    groups = [group.measurement for group in runtime_report.groups if group.measurement]
    if not groups:
        return runtime_report.verdict
    worst = max(groups, key=lambda group: group.max_regret)
    return (
        f"{runtime_report.verdict}; {sum(group.tokens for group in groups)} tokens, "
        f"max regret {worst.max_regret:.3f}, limit {worst.token_limit:.3f}, "
        f"mean {worst.mean_regret:.4f}, noise floor {worst.noise_floor:.3f}, "
        f"log-probabilities {max(group.log_prob_error or 0 for group in groups):.2f} floors off"
    )


def run_dtype(root, toolchain, model, adapter, dtype):
    """The figures, and what went other than it should."""
    figures = Figures()
    bundle = build(root, toolchain, model, adapter, dtype, figures)
    runtimes = {name: load_runtime(name, toolchain.target) for name in ("python", "cpp")}

    def gate(label, chosen):
        job = GateJob(
            bundle=bundle,
            runtimes=chosen,
            settings=GateSettings(),
            model_dir=model,
            adapters={adapter.name: adapter},
            workdir=root / label,
        )
        with timed(figures, f"Gate, {label}"):
            report = run_gate(job)
        figures[f"Gate, {label}"] += f" (reference {report.timings['reference']} s)"
        for name, result in report.runtimes.items():
            figures[f"`{name}`, {label}"] = regrets(result)
        return report

    healthy = gate("healthy", list(runtimes.values()))
    faulty = gate("mis-sliced", [Faulty(runtimes["cpp"], sliced_as_0_16)])
    causes = [finding.cause for finding in faulty.runtimes["cpp"].findings]
    figures["Diagnosis"] = ", ".join(causes) or "none"
    for name, runtime in runtimes.items():
        figures[f"`{name}`, batch of 8"] = (
            f"{tokens_per_second(runtime, bundle, root):.0f} tokens/s"
        )
    problems = [] if healthy.passed else [f"{dtype}, healthy:\n{healthy.reason()}"]
    if faulty.verdict != "wrong" or causes != ["adapter_sliced"]:
        problems.append(f"{dtype}, mis-sliced: {faulty.verdict}\n{faulty.reason()}")
    return figures, problems


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.2-3b")
    parser.add_argument("--dtype", nargs="+", default=["float16", "bfloat16"])
    parser.add_argument("--cpu", action="store_true", help="to try it where there is no GPU")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    if not arguments.cpu and not local_gpus():
        sys.exit("There is no NVIDIA GPU here. Try --cpu --shape tiny.")
    gpu = None if arguments.cpu else local_gpus()[0].name
    toolchain = load_toolchain(ToolchainSettings(gpu=gpu))
    machine = f"{hardware()}; {toolchain.measure()}"
    columns, problems = {}, []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(SAFE_ENVIRONMENT, ENGINESMITH_HOME=scratch)
        model = write_seeded_model(
            Path(scratch, "model"), arguments.shape, "cuda" if gpu else "cpu"
        )
        adapter = write_adapter(Path(scratch, "seeded"), model, rank=16, gain=0.05)
        for dtype in arguments.dtype:
            with tempfile.TemporaryDirectory(dir=scratch) as root:
                columns[dtype], found = run_dtype(Path(root), toolchain, model, adapter, dtype)
            problems += found
    if arguments.json:
        print(json.dumps({"shape": arguments.shape, "hardware": machine, **columns}, indent=2))
    else:
        print(f"{arguments.shape} at TP 2, on {machine}\n")
        print(f"| | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
        for row in columns[arguments.dtype[0]]:
            print(f"| {row} | {' | '.join(column[row] for column in columns.values())} |")
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
