"""Fetch and upload against rclone and s5cmd, each with its defaults, on a MinIO of its own.

python -m benchmarks.transfer [--only fetch|upload] [--gb 3.4] [--rounds 3] [--json]
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import enginesmith
from benchmarks.measure import Timing, hardware, interleave, measure, table
from benchmarks.slow_network import slow_network
from enginesmith.machine import Target
from enginesmith.registry import Details, Manifest, Registry
from enginesmith.store import StageOutput, Store, open_store
from tests.support.s3 import find_tool, make_bucket, minio_server

RANKS = 2
ADAPTER_BYTES = 8 << 20
TARGET = Target(toolchain="tensorrt_llm", version="1.2.1", gpu="A100-80GB")
LATENCY_SECONDS = 0.03
# About half of what S3 gives a connection, so that on two cores the cap decides and not the CPU.
CONNECTION_CAP = 40e6
RCLONE, VERIFYING_RCLONE = "rclone copy, unverified", "rclone copy, with its own check"
S5CMD = "s5cmd cp, unverified"
FETCH, FETCH_WITH_CONFIG = "enginesmith fetch, verified", "the same fetch, with an AWS config file"
UPLOAD = """
import pathlib, sys
from enginesmith.store import StageOutput, open_store
open_store(sys.argv[1]).put("engine", "k", pathlib.Path(sys.argv[2]), StageOutput(), name="llama")
"""


def write_engine(folder: Path, size: int) -> Path:
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    for rank in range(RANKS):
        with (folder / f"rank{rank}.engine").open("wb") as file:
            while (left := size // RANKS - file.tell()) > 0:
                file.write(os.urandom(min(left, 16 << 20)))
    return folder


def publish(store: Store, engine: Path | None, label: str) -> Manifest:
    """The engine or, for None, the one that the store has, with a new adapter."""

    def make_adapter(folder: Path) -> StageOutput:
        (folder / "model.lora_weights.npy").write_bytes(os.urandom(ADAPTER_BYTES))
        return StageOutput()

    parts = {
        "engine": store.put("engine", "k", engine, StageOutput(), name="llama")
        if engine
        else store.lookup("engine", "k"),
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


def rclone_command(*words: str | Path, endpoint: str | None = None) -> list[str | Path]:
    """Return rclone's command line. Words that start with s3:// name the benchmark's MinIO."""
    remote = f":s3,provider=Minio,env_auth,endpoint='{endpoint or os.environ['AWS_ENDPOINT_URL']}':"
    return [find_tool("rclone"), "--config=", *(str(w).replace("s3://", remote) for w in words)]


def upload_with_rclone(engine: Path, location: str) -> None:
    """Give rclone a copy that it can verify: of large objects, only its own carry an MD5."""
    measure(rclone_command("copy", engine, location))
    listed = subprocess.check_output(rclone_command("lsjson", "--hash", location))
    if not all(each.get("Hashes", {}).get("md5") for each in json.loads(listed)):
        sys.exit(f"rclone has no MD5 for {location}, so its check would check nothing.")


def s5cmd_command(source: str, dest: str, endpoint: str | None = None) -> list[str | Path]:
    endpoint = endpoint or os.environ["AWS_ENDPOINT_URL"]
    return [find_tool("s5cmd"), "--endpoint-url", endpoint, "cp", source, dest]


def compare_uploads(root: Path, bucket: str, size: int, rounds: int) -> dict:
    store, engine = open_store(f"{bucket}/upload"), write_engine(root / "upload", size)

    def empty_store(_: str = "") -> None:
        store.backend.delete(entry.key for entry in store.backend.entries(""))
        os.sync()  # so that no command pays for the last one's writes

    uploads = {
        "s5cmd cp": s5cmd_command(f"{engine}/", f"{store.location}/copy/"),
        "enginesmith upload, hashed": upload_command(store, engine),
    }
    timings = interleave(uploads, rounds=rounds, before=empty_store, env=_endpoint())
    empty_store()
    small = measure(upload_command(store, write_engine(root / "tenth", size // 10)), _endpoint())
    shutil.rmtree(engine)
    return {"timings": timings, "peak_mib_at_a_tenth": small.peak_mib}


def compare_fetches(root: Path, bucket: str, size: int, rounds: int) -> dict:
    dest, stores = root / "dest", {}
    for label, count in {"whole": size, "half": size // 2, "empty": 0}.items():
        stores[label] = open_store(f"{bucket}/{label}")
        publish(stores[label], write_engine(root / label, count), "one")
        if label == "whole":
            upload_with_rclone(root / label, f"{bucket}/rclone")
        shutil.rmtree(root / label)
    whole, half, empty = stores.values()

    def empty_dest(_: str = "") -> None:
        shutil.rmtree(dest, ignore_errors=True)
        os.sync()

    # With a profile or a role, botocore resolves the settings, and importing it takes time.
    (root / "aws-config").write_text("[default]\n")
    with_config = ["env", f"AWS_CONFIG_FILE={root / 'aws-config'}"]
    nearby = {
        RCLONE: rclone_command("copy", "--ignore-checksum", _parts(whole), dest),
        VERIFYING_RCLONE: rclone_command("copy", f"{bucket}/rclone", dest),
        FETCH: fetch_command(whole, dest),
        "of which start-up (an empty engine)": fetch_command(empty, dest),
        FETCH_WITH_CONFIG: [*with_config, *fetch_command(whole, dest)],
    }
    loopback = interleave(nearby, rounds=rounds, before=empty_dest, env=_endpoint())

    with slow_network(os.environ["AWS_ENDPOINT_URL"], LATENCY_SECONDS, CONNECTION_CAP) as relay:
        far = {
            RCLONE: rclone_command("copy", "--ignore-checksum", _parts(half), dest, endpoint=relay),
            S5CMD: s5cmd_command(f"{_parts(half)}/*", f"{dest}/", endpoint=relay),
            FETCH: fetch_command(half, dest),
        }
        distant = interleave(far, rounds=rounds, before=empty_dest, env=_endpoint(relay))

    empty_dest()
    measure(fetch_command(half, dest), _endpoint())
    publish(half, None, "two")
    update = enginesmith.fetch(
        "llama", dest, store=half.location, gpu=TARGET.gpu, toolchain_version=TARGET.version
    )

    def ratio(timings: dict[str, Timing], peer: str, target: float) -> dict:
        return {"ratio": timings[FETCH].wall_seconds / timings[peer].wall_seconds, "target": target}

    return {
        "loopback": loopback,
        "distant": distant,
        "ratios": {
            "unverified rclone": ratio(loopback, RCLONE, 1.45),
            "verifying rclone": ratio(loopback, VERIFYING_RCLONE, 0.7),
            "rclone, with latency and a cap": ratio(distant, RCLONE, 1),
            "s5cmd, with latency and a cap": ratio(distant, S5CMD, 1),
        },
        "peak_mib": max(
            t.peak_mib for t in (loopback[FETCH], loopback[FETCH_WITH_CONFIG], distant[FETCH])
        ),
        "update": {"bytes_moved": update.bytes_moved, "adapter_bytes": ADAPTER_BYTES},
    }


def _parts(store: Store) -> str:
    return f"{store.location}/releases/llama/parts"


def _endpoint(url: str | None = None) -> dict[str, str]:
    return {"AWS_ENDPOINT_URL": url or os.environ["AWS_ENDPOINT_URL"]}


def _print_fetches(found: dict, gb: float) -> None:
    print(f"\n{table(found['loopback'])}\n")
    print(
        f"{gb / 2:g} GB, with {LATENCY_SECONDS * 1000:g} ms of latency and "
        f"{CONNECTION_CAP / 1e6:g} MB/s on each connection\n\n{table(found['distant'])}\n"
    )
    for peer, each in found["ratios"].items():
        print(f"Fetch takes {each['ratio']:.2f}x {peer} (target: at most {each['target']}x)")
    print(f"Fetch peaks at {found['peak_mib']:.0f} MiB (target: under 128)")
    moved = found["update"]["bytes_moved"]
    print(f"After an adapter of {ADAPTER_BYTES:,} bytes changed, fetch moved {moved:,} bytes")


def main() -> None:
    cases = {"upload": compare_uploads, "fetch": compare_fetches}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=cases)
    parser.add_argument("--gb", type=float, default=3.4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if not all(map(find_tool, ("minio", "rclone", "s5cmd"))):
        sys.exit("This needs MinIO, rclone and s5cmd: run `make tools`.")
    found: dict = {"hardware": hardware(), "bytes": int(options.gb * 1e9)}
    with tempfile.TemporaryDirectory() as root, minio_server(Path(root, "minio")) as settings:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(settings, HOME=root, ENGINESMITH_HOME=f"{root}/home")
        # An installed package has its bytecode; here the warm-up round writes it.
        os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=f"{root}/bytecode")
        bucket = make_bucket(settings)
        for case in [options.only] if options.only else cases:
            found[case] = cases[case](Path(root), bucket, found["bytes"], options.rounds)
    if options.json:
        print(json.dumps(found, indent=2, default=asdict))
        return
    print(f"{options.gb} GB, MinIO over loopback, {found['hardware']}")
    if upload := found.get("upload"):
        print(f"\n{table(upload['timings'])}\n")
        print(f"At a tenth of the size, upload peaks at {upload['peak_mib_at_a_tenth']:.0f} MiB")
    if "fetch" in found:
        _print_fetches(found["fetch"], options.gb)


if __name__ == "__main__":
    main()
