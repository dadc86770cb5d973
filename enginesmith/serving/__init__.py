"""Triton: the model repository, its server, and the runtime that validates it."""

from enginesmith.machine import ToolchainName


def available(toolchain: ToolchainName = "torch") -> str | None:
    """Why this machine cannot run Triton for the toolchain, or None if it can."""
    from enginesmith.serving.installation import obstacle

    return obstacle(toolchain)
