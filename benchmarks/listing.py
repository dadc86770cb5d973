"""How `list` grows with the number of releases, in a folder and on MinIO.

python -m benchmarks.listing [--releases 2000] [--rounds 3] [--json]
"""

import argparse
import json
import os
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks.measure import hardware, interleave, table
from enginesmith.machine import Target
from enginesmith.registry import Details, Registry
from enginesmith.store import layout, open_store
from tests.support.s3 import find_tool, make_bucket, minio_server

RELEASES_PER_NAME = 10
TARGET = Target(toolchain="tensorrt_llm", version="1.2.1", gpu="A100-80GB")
DETAILS = Details(target=TARGET, recipe={"tp_size": 2})


def fill(location: str, releases: int) -> None:
    """Publish one name, and copy what `list` reads or lists of it for the others."""
    registry = Registry(open_store(location))
    for number in range(RELEASES_PER_NAME):
        manifest = registry.publish("model-0", str(number), {}, DETAILS)
        registry.promote("model-0", [manifest.id], "latest")
    catalog = registry.catalog("model-0")
    for number in range(1, releases // RELEASES_PER_NAME):
        copy = catalog.model_copy(update={"name": f"model-{number}"})
        for key in (layout.catalog(copy.name), layout.catalog_copy(copy.name)):
            registry.backend.write(key, copy.encode())
        for release in copy.releases:
            registry.backend.write(layout.manifest(copy.name, release.id), b"")


def time_listings(location: str, counts: list[int], rounds: int, settings: dict) -> dict:
    commands = {}
    for count in counts:
        store = f"{location}/{count}"
        fill(store, count)
        command = [sys.executable, "-m", "enginesmith", "list", "--store", store]
        commands[f"list, {count:,} releases"] = command
    return interleave(commands, rounds=rounds, env=settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--releases", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if not find_tool("minio"):
        sys.exit("This needs MinIO: run `make tools`.")
    counts = [RELEASES_PER_NAME, options.releases // 4, options.releases]
    with tempfile.TemporaryDirectory() as root, minio_server(Path(root, "minio")) as settings:
        os.environ.update(settings, ENGINESMITH_HOME=f"{root}/home")
        stores = {"folder": f"{root}/store", "MinIO": make_bucket(settings)}
        found = {
            kind: time_listings(location, counts, options.rounds, settings)
            for kind, location in stores.items()
        }
    if options.json:
        print(json.dumps({"hardware": hardware(), **found}, indent=2, default=asdict))
        return
    print(f"{RELEASES_PER_NAME} releases a name, {hardware()}")
    for kind, timings in found.items():
        print(f"\n{kind}\n\n{table(timings)}")


if __name__ == "__main__":
    main()
