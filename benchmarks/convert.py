"""`enginesmith convert` at TP 2 against `cp` of the same model, as whole processes."""

import argparse
import hashlib
import json
import math
import shutil
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import numpy as np

from benchmarks.measure import hardware, interleave, measure, table
from enginesmith.checkpoint.layout import stage_tensors
from enginesmith.model.arrays import as_bytes, cast, read_rows
from enginesmith.model.config import read_model
from enginesmith.model.safetensors_file import make_header, read_header
from enginesmith.sources import local_copy

GOLDEN = Path(__file__).parent.parent / "tests/fixtures/golden"
GOLDEN /= "smollm2-1.7b-instruct-float16-tp2.json"

# Hidden size, intermediate size, layers and vocabulary, all with 32 heads.
SHAPES = {
    "tenth": (2048, 8192, 2, 8192),
    "llama-2-7b": (4096, 11008, 32, 32000),
    "tenfold": (6144, 16384, 37, 49152),
}

_WITH_DIGESTS = """
import sys
from pathlib import Path
from enginesmith.checkpoint import convert_checkpoint
model, out = map(Path, sys.argv[1:])
out.mkdir()
convert_checkpoint(model, out, dtype="bfloat16", tp_size=2, digests=True)
"""


def write_seeded_model(folder: Path, shape: str) -> Path:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size")
    config = {"model_type": "llama", "dtype": "bfloat16", "num_attention_heads": 32}
    folder.mkdir()
    config |= dict(zip(names, SHAPES[shape], strict=True))
    (folder / "config.json").write_text(json.dumps(config))
    stacks = stage_tensors(read_model(folder)).values()
    shapes = {source.name: source.shape for stack in stacks for source in stack}
    block = cast(np.random.default_rng(0).normal(0, 0.02, 1 << 22), "bfloat16")
    count = sum(map(math.prod, shapes.values()))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(make_header(shapes, "bfloat16"))
        for start in range(0, count, block.size):
            file.write(as_bytes(block[: count - start]))
    return folder


def check_against_upstream(out: Path, golden: dict) -> None:
    for file, expected in golden["files"].items():
        found = {
            name: hashlib.sha256(as_bytes(read_rows(tensor))).hexdigest()
            for name, tensor in read_header(out / file).items()
        }
        if found != {name: t["sha256"] for name, t in expected.items() if "derived" not in t}:
            sys.exit(f"{file} differs from what TensorRT-LLM's converter wrote.")


def compare(scratch: Path, shape: str | None, rounds: int) -> dict:
    golden, out = json.loads(GOLDEN.read_text()), scratch / "out"
    hub_id, revision = golden["source"]["hub_id"], golden["source"]["revision"]
    if shape:
        model = write_seeded_model(scratch / "model", shape)
    else:
        model = local_copy(hub_id, "model", revision=revision)
    small = write_seeded_model(scratch / "small", "tenth")

    def convert(source: Path, dtype: str) -> list:
        command = [sys.executable, "-m", "enginesmith", "convert", source, out]
        return [*command, "--dtype", dtype, "--tp-size", "2"]

    def clear(_: str = "") -> None:
        shutil.rmtree(out, ignore_errors=True)

    commands = {
        "cp": ["cp", "--reflink=never", model / "model.safetensors", out / "copy"],
        "convert, bfloat16 kept": convert(model, "bfloat16"),
        "convert, to float16": convert(model, "float16"),
        "bfloat16 with digests": [sys.executable, "-c", _WITH_DIGESTS, model, out],
    }

    def before(name: str) -> None:
        clear()
        if name == "cp":
            out.mkdir()

    # An installed package has its bytecode, so the warm-up round may write it.
    env = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(scratch / "bytecode")}
    timings = interleave(commands, rounds=rounds, before=before, env=env)
    peaks = {}
    for source in (small, model):
        clear()
        size = (source / "model.safetensors").stat().st_size
        peaks[f"{size / 1e9:.1f} GB"] = measure(convert(source, "float16"), env).peak_mib
    if not shape:
        check_against_upstream(out, golden)
    return {"model": shape or hub_id, "hardware": hardware(), "timings": timings, "peaks": peaks}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shape",
        choices=SHAPES,
        help="seeded weights of 0.3, 13 or 35 GB, instead of SmolLM2-1.7B-Instruct",
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scratch", type=Path, help="on the disk to measure")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        result = compare(Path(scratch), arguments.shape, arguments.rounds)
    if arguments.json:
        print(json.dumps(result, indent=2, default=asdict))
        return
    print(f"{result['model']} at TP 2, on {result['hardware']}\n\n{table(result['timings'])}\n")
    peaks = ", ".join(f"{mib:.0f} MiB for {size}" for size, mib in result["peaks"].items())
    print(f"Peak memory, to float16: {peaks}.")
    if not arguments.shape:
        print("Every float16 tensor has the SHA-256 of upstream's.")


if __name__ == "__main__":
    main()
