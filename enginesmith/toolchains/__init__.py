"""Toolchains build an engine from a checkpoint and implement the runtimes that run it."""

from enginesmith.toolchains.interface import Toolchain
from enginesmith.toolchains.settings import ToolchainSettings


def load_toolchain(settings: ToolchainSettings) -> Toolchain:
    if settings.name == "torch":
        from enginesmith.toolchains.embedded.toolchain import EmbeddedToolchain

        return EmbeddedToolchain(settings)
    if settings.backend == "pytorch":
        from enginesmith.toolchains.engineless.toolchain import EnginelessToolchain

        return EnginelessToolchain(settings)
    from enginesmith.toolchains.trtllm.toolchain import TrtllmToolchain

    return TrtllmToolchain(settings)
