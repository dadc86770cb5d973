"""Shortens the start of our Python processes. Run as a module, it runs another module that way.

Importing torch, transformers or Prefect makes millions of objects that live until the end, and by
default Python spends about a third of that time searching them for cycles.
"""

import atexit
import gc
import runpy
import sys
from pathlib import Path

_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000


def collect_garbage_rarely() -> None:
    """Search for cycles less often, and not at all on the way out."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def module_command(module: str, python: str | Path | None = None) -> list[str | Path]:
    """Return the command line that runs a module like `python -m`, but starts sooner."""
    return [python or sys.executable, "-P", "-m", "enginesmith.startup", module]


if __name__ == "__main__":
    collect_garbage_rarely()
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
