"""The nightly run over unchanged recipes.

python -m benchmarks.nightly [--recipes 200]
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

from benchmarks.measure import hardware
from enginesmith.fleet.connection import configure_prefect
from enginesmith.store import open_store
from tests.support.environment import SAFE_ENVIRONMENT
from tests.support.prefect_server import temporary_server

RECIPE = "name: {name}\nmodel: HuggingFaceTB/SmolLM2-135M-Instruct\ndtype: float16\ntp_size: 3\n"


def write_recipes(folder: Path, count: int) -> Path:
    folder.mkdir()
    for number in range(count):
        (folder / f"{number}.yaml").write_text(RECIPE.format(name=f"model-{number}"))
    return folder


def nightly(folder: Path, most: int) -> None:
    configure_prefect()
    with open_store().scratch() as scratch, temporary_server(scratch) as wait_until_ready:
        from enginesmith.flows.nightly import rebuild_all

        wait_until_ready()
        counts = [most // 4, most // 2, most]
        folders = [write_recipes(folder / f"{count} recipes", count) for count in counts]
        rebuild_all(str(folders[-1]))  # publishes the one engine under every name
        print("| Unchanged recipes | Wall | Each | Stages run |\n|---|---|---|---|")
        for count, recipes in zip(counts, folders, strict=True):
            start = time.perf_counter()
            rows = rebuild_all(str(recipes))
            seconds = time.perf_counter() - start
            redone = sum(row["outcome"] != "unchanged" for row in rows)
            print(f"| {count} | {seconds:.1f} s | {seconds / count * 1000:.0f} ms | {redone} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", type=int, default=200)
    arguments = parser.parse_args()
    print(hardware(), end="\n\n")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for variable in ("ENGINESMITH_STORE", "ENGINESMITH_TOOLS", "PREFECT_API_URL"):
            os.environ.pop(variable, None)
        os.environ.update(SAFE_ENVIRONMENT, ENGINESMITH_HOME=str(folder / "home"))
        nightly(folder, arguments.recipes)


if __name__ == "__main__":
    main()
