"""Stands in for the tritonserver of NVIDIA's image. Rank 0 becomes the wheel's real server."""

import json
import os
import signal
import sys
from pathlib import Path

record = Path(os.environ["STANDIN_RECORD"])
rank = int(os.environ.get("OMPI_COMM_WORLD_RANK", 0))
facts = {
    "pid": os.getpid(),
    "arguments": sys.argv[1:],
    "path": os.environ["PATH"].split(os.pathsep),
    "world_size": os.environ.get("OMPI_COMM_WORLD_SIZE"),
    "orchestrator": os.environ.get("TRTLLM_ORCHESTRATOR"),
}
(record / f"rank{rank}.json").write_text(json.dumps(facts))
if rank > 0:
    signal.pause()  # as in the real backend, the other ranks never finish loading
command, env = json.loads((record / "real.json").read_text())
os.execve(command[0], [*command, *sys.argv[1:]], os.environ | env)
