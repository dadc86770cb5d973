"""The fault soak: python -m tests.soak [--steps 10000] [--seed 0] [--on folder|minio]"""

import argparse
import logging
import os
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from tests.soak.machine import Machine
from tests.support.environment import SAFE_ENVIRONMENT
from tests.support.s3 import make_bucket, minio_server

STEPS_PER_STORE = 200


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first store; the next adds 1")
    parser.add_argument("--on", choices=["folder", "minio"], default="folder")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
        os.environ.update(SAFE_ENVIRONMENT, ENGINESMITH_HOME=f"{root}/home")
        location = root
        if options.on == "minio":
            settings = stack.enter_context(minio_server(Path(root, "minio")))
            os.environ.update(settings)
            location = make_bucket(settings)
        for seed, done in enumerate(range(0, options.steps, STEPS_PER_STORE), options.seed):
            machine = Machine(f"{location}/store-{seed}", Path(root, f"dest-{seed}"), seed)
            machine.run(min(STEPS_PER_STORE, options.steps - done))
            outcomes += machine.outcomes
            print(f"seed {seed}: {outcomes.total()} steps so far", flush=True)
    for (step, outcome), count in sorted(outcomes.items()):
        print(f"{count:6}  {step}, {outcome}")
    print("No rule was broken.")


if __name__ == "__main__":
    main()
