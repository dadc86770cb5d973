"""Prefect flows."""

import os

# A worker starts a flow without the command line, which sets this for its own runs. PyTorch's
# threads otherwise spin while they wait, and crawl on a busy machine.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
