"""`make bench`: every speed comparison that needs no GPU."""

import subprocess
import sys

for name in ("convert", "transfer", "listing", "nightly", "front", "against_release"):
    print(f"\n## python -m benchmarks.{name}\n", flush=True)
    if status := subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode:
        sys.exit(status)
