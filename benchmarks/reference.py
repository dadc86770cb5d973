"""The gate's reference on a GPU: its memory, its time, and the noise of real GPU kernels.

A seeded model of a real one's shape answers the standard suite in transformers, in half precision
with cuBLAS and fused attention. The gate judges that within each memory limit in turn.
"""

import argparse
import gc
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.gpu import SHAPES, write_seeded_model
from benchmarks.measure import hardware
from enginesmith.engine.info import Limits
from enginesmith.gate.judge.checks import judge_group
from enginesmith.gate.judge.protocol import Vocabulary
from enginesmith.gate.judge.scored import EngineUnderTest
from enginesmith.gate.reference.model import ReferenceModel
from enginesmith.gate.reference.scores import Precision
from enginesmith.gate.settings import GateSettings
from enginesmith.gate.suite import Suite
from enginesmith.model.tokens import load_tokens
from tests.gate.support import Native
from tests.support.models import write_adapter

GIB = 2**30
A100_40GB = 39 * GIB  # what is left of it beside CUDA's own context
LIMITS = Limits(max_batch_size=8, max_input_len=8191, max_seq_len=8192, max_num_tokens=8192)
LAYER = 1


def halve_mlp(model):
    model.get_submodule(f"model.layers.{LAYER}.mlp.down_proj").weight.mul_(0.5)


def record(model_dir, dtype, groups, adapters, prepare=None):
    runtime = Native(model_dir, dtype, prepare, adapters=adapters, device="cuda", log_probs=True)
    recording = runtime.run(None, [batch for group in groups for batch in group.batches])
    del runtime
    gc.collect()
    torch.cuda.empty_cache()
    return recording


def judge(title, model_dir, adapters, engine, groups, recording, memory):
    """Print one row. The limit is real: torch refuses to allocate beyond it."""
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, memory / total))
    torch.cuda.reset_peak_memory_stats()
    reference = ReferenceModel(model_dir, adapters, free_bytes={0: memory})
    started = time.perf_counter()
    is_resident = reference.fits_on_gpus()
    loaded = time.perf_counter()
    results = [judge_group(group, recording, reference, engine) for group in groups]
    cells = [
        title,
        f"{memory / GIB:.1f} GiB",
        "resident" if is_resident else "streamed",
        f"{loaded - started:.1f} s",
        f"{time.perf_counter() - loaded:.1f} s",
        f"{torch.cuda.max_memory_allocated() / GIB:.1f} GiB",
        ", ".join(f"{each.measurement.log_prob_error or 0:.2f}" for each in results),
        " ".join(each.finding.summary for each in results if each.finding) or "passed",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    reference.release()
    torch.cuda.set_per_process_memory_fraction(1.0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--dtype", nargs="+", default=["bfloat16", "float16"])
    arguments = parser.parse_args()
    print(f"{arguments.shape} on {torch.cuda.get_device_name()} with {hardware()}\n")
    print("| Run | Limit | Weights | Load | Judge | Peak | Log-probability error | Gate |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        model_dir = write_seeded_model(Path(scratch, "model"), arguments.shape, "cuda")
        size = sum(path.stat().st_size for path in model_dir.glob("*.safetensors"))
        adapters = {"seeded": write_adapter(Path(scratch, "seeded"), model_dir, rank=16, gain=0.05)}
        vocabulary = Vocabulary(load_tokens(model_dir), SHAPES[arguments.shape]["vocab_size"])
        suite = Suite(GateSettings(), vocabulary.tokens, vocabulary.size, LIMITS, "transformers")
        groups = suite.groups(list(adapters), speculates=False)
        for dtype in arguments.dtype:
            engine = EngineUnderTest(vocabulary, Precision(dtype), adapters=tuple(adapters))
            healthy = record(model_dir, dtype, groups, adapters)
            is_first = dtype == arguments.dtype[0]
            for memory in [max(A100_40GB, 2 * size), size // 5][: 2 if is_first else 1]:
                judge(f"{dtype}, healthy", model_dir, adapters, engine, groups, healthy, memory)
            if is_first:
                faulty = record(model_dir, dtype, groups[:1], {}, halve_mlp)
                title = f"{dtype}, MLP of layer {LAYER} halved"
                judge(
                    title, model_dir, adapters, engine, groups[:1], faulty, max(A100_40GB, 2 * size)
                )


if __name__ == "__main__":
    main()
