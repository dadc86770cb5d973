"""Fetch against rclone and upload against s5cmd, on a MinIO of its own.

python -m benchmarks.transfer [--gb 2.1] [--rounds 3] [--json]
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import enginesmith
from benchmarks.measure import hardware, interleave, measure, table
from enginesmith.machine import Target
from enginesmith.registry import Details, Manifest, Registry
from enginesmith.store import Made, Store, open_store
from tests.support.s3 import find_tool, make_bucket, minio_server

RANKS = 2
ADAPTER_BYTES = 8 << 20
TARGET = Target(toolchain="tensorrt_llm", version="1.2.1", gpu="A100-80GB")
UPLOAD = """
import pathlib, sys
from enginesmith.store import Made, open_store
open_store(sys.argv[1]).put("engine", "k", pathlib.Path(sys.argv[2]), Made(), name="llama")
"""


def write_engine(folder: Path, size: int) -> Path:
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    for rank in range(RANKS):
        with (folder / f"rank{rank}.engine").open("wb") as file:
            while (left := size // RANKS - file.tell()) > 0:
                file.write(os.urandom(min(left, 16 << 20)))
    return folder


def publish(store: Store, engine: Path, label: str) -> Manifest:
    """The engine with a new adapter."""

    def make_adapter(folder: Path) -> Made:
        (folder / "model.lora_weights.npy").write_bytes(os.urandom(ADAPTER_BYTES))
        return Made()

    parts = {
        "engine": store.put("engine", "k", engine, Made(), name="llama"),
        "adapters/support": store.produce("adapter", label, make_adapter, name="llama")[0],
    }
    registry = Registry(store)
    manifest = registry.publish("llama", label, parts, Details(target=TARGET))
    registry.advance("llama", "latest", manifest, started_at=store.now(), scheduled=False)
    return manifest


def upload_command(store: Store, engine: Path) -> list[str | Path]:
    return [sys.executable, "-c", UPLOAD, store.location, engine]


def fetch_command(store: Store, dest: Path) -> list[str | Path]:
    target = ["--gpu", TARGET.gpu, "--toolchain-version", TARGET.version]
    fetch = [sys.executable, "-m", "enginesmith", "fetch", "llama", dest]
    return [*fetch, "--store", store.location, *target]


def run(root: Path, size: int, rounds: int) -> dict:
    with minio_server(root / "minio") as settings:
        os.environ.update(settings, ENGINESMITH_HOME=str(root / "home"))
        # An installed package has its bytecode; here the warm-up round writes it.
        os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=str(root / "bytecode"))
        bucket, dest = make_bucket(settings), root / "dest"
        store, small_store = open_store(f"{bucket}/large"), open_store(f"{bucket}/small")
        engine = write_engine(root / "engine", size)

        def empty_store(_: str = "") -> None:
            store.backend.delete(entry.key for entry in store.backend.entries(""))
            os.sync()  # so that no command pays for the last one's writes

        def empty_dest(_: str = "") -> None:
            shutil.rmtree(dest, ignore_errors=True)
            os.sync()

        s5cmd = [find_tool("s5cmd"), "--endpoint-url", settings["AWS_ENDPOINT_URL"], "cp"]
        uploads = {
            "s5cmd cp": [*s5cmd, f"{engine}/", f"{store.location}/copy/"],
            "enginesmith upload, hashed": upload_command(store, engine),
        }
        upload = interleave(uploads, rounds=rounds, before=empty_store, env=settings)

        empty_store()
        publish(store, engine, "one")
        empty = open_store(f"{bucket}/empty")
        publish(empty, write_engine(root / "empty", 0), "one")
        remote = f":s3,provider=Minio,env_auth,endpoint='{settings['AWS_ENDPOINT_URL']}':"
        parts = f"{remote}{store.location.removeprefix('s3://')}/releases/llama/parts"
        rclone = [find_tool("rclone"), "--config=", "copy", "--ignore-checksum", parts, dest]
        fetches = {
            "rclone copy, unverified": rclone,
            "enginesmith fetch, verified": fetch_command(store, dest),
            "of which start-up (an empty engine)": fetch_command(empty, dest),
        }
        fetch = interleave(fetches, rounds=rounds, before=empty_dest, env=settings)

        empty_dest()
        measure(fetch_command(store, dest), settings)
        publish(store, engine, "two")
        update = enginesmith.fetch(
            "llama", dest, store=store.location, gpu=TARGET.gpu, toolchain_version=TARGET.version
        )

        empty_dest()
        small = write_engine(root / "small", size // 10)
        small_upload = measure(upload_command(small_store, small), settings)
        publish(small_store, small, "one")
        small_fetch = measure(fetch_command(small_store, dest), settings)
    return {
        "hardware": hardware(),
        "bytes": size,
        "upload": upload,
        "fetch": fetch,
        "peak_mib_at_a_tenth": {"upload": small_upload.peak_mib, "fetch": small_fetch.peak_mib},
        "update": {"bytes_moved": update.bytes_moved, "adapter_bytes": ADAPTER_BYTES},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=2.1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if not all(map(find_tool, ("minio", "rclone", "s5cmd"))):
        sys.exit("This needs MinIO, rclone and s5cmd: run `make tools`.")
    with tempfile.TemporaryDirectory() as root:
        found = run(Path(root), int(options.gb * 1e9), options.rounds)
    if options.json:
        print(json.dumps(found, indent=2, default=asdict))
        return
    print(f"{options.gb} GB, MinIO over loopback, {found['hardware']}\n")
    print(table(found["upload"]), table(found["fetch"]), sep="\n\n", end="\n\n")
    small = found["peak_mib_at_a_tenth"]
    print(f"Peak at a tenth the size: upload {small['upload']:.0f}, fetch {small['fetch']:.0f} MiB")
    moved = found["update"]["bytes_moved"]
    print(f"After an adapter of {ADAPTER_BYTES:,} bytes changed, fetch moved {moved:,} bytes")


if __name__ == "__main__":
    main()
