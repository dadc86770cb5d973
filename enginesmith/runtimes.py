"""The table of runtimes: which ones can run an engine of each toolchain and version."""

from collections.abc import Callable
from dataclasses import dataclass

from packaging.version import Version

from enginesmith.engine.info import EngineInfo
from enginesmith.engine.runtime import Runtime
from enginesmith.errors import InputError, did_you_mean
from enginesmith.machine import Target, ToolchainName
from enginesmith.serving.runtime import OpenAIRuntime, TritonRuntime
from enginesmith.serving.settings import ServingSettings
from enginesmith.serving.trtllm_serve.runtime import TrtllmServeRuntime
from enginesmith.toolchains.embedded.runtime import EmbeddedRuntime
from enginesmith.toolchains.trtllm import runtimes as trtllm


@dataclass(frozen=True)
class RuntimeEntry:
    """One runtime of one toolchain."""

    toolchain: ToolchainName
    name: str
    create: Callable[[str, ServingSettings], Runtime]
    """Takes the toolchain's version and the recipe's serving settings."""
    since: tuple[int, ...] = ()
    """The first version of the toolchain that has it."""
    has_engine: bool = True
    """False for a runtime of releases without an engine."""


def _served(toolchain: ToolchainName, kind: type[TritonRuntime]) -> RuntimeEntry:
    """Return the row of a runtime that serves the release's Triton repository."""
    return RuntimeEntry(toolchain, kind.name, lambda _, s: kind(s.chunked_context, toolchain))


RUNTIMES = (
    RuntimeEntry("torch", "python", lambda *_: EmbeddedRuntime("python", compiled=False)),
    RuntimeEntry("torch", "cpp", lambda *_: EmbeddedRuntime("cpp", compiled=True)),
    _served("torch", TritonRuntime),
    _served("torch", OpenAIRuntime),
    RuntimeEntry("tensorrt_llm", "python", lambda version, _: trtllm.PythonRunner(version)),
    RuntimeEntry("tensorrt_llm", "cpp", lambda version, _: trtllm.CppRunner(version)),
    RuntimeEntry("tensorrt_llm", "executor", lambda version, _: trtllm.NativeExecutor(version)),
    RuntimeEntry(
        "tensorrt_llm", "pytorch", lambda version, _: trtllm.PytorchBackend(version), (1,)
    ),
    _served("tensorrt_llm", TritonRuntime),
    _served("tensorrt_llm", OpenAIRuntime),
    RuntimeEntry(
        "tensorrt_llm",
        "openai",
        lambda _, s: TrtllmServeRuntime(s.chunked_context),
        has_engine=False,
    ),
)


def offered_runtimes(target: Target) -> dict[str, RuntimeEntry]:
    """Return the rows of the table that apply to a target, by the runtime's name."""
    return {
        entry.name: entry
        for entry in RUNTIMES
        if (entry.toolchain, entry.has_engine) == (target.toolchain, target.has_engine)
        and (not entry.since or Version(target.version).release >= entry.since)
    }


def load_runtime(name: str, target: Target, serving: ServingSettings | None = None) -> Runtime:
    """Return the named runtime for a target, or refuse a name that the target does not have."""
    offered = offered_runtimes(target)
    if name not in offered:
        whose = target.toolchain if target.has_engine else "The pytorch backend of tensorrt_llm"
        raise InputError(
            f"{whose} {target.version} has no runtime '{name}'." + did_you_mean(name, offered)
        )
    return offered[name].create(target.version, serving or ServingSettings())


def drop_doubted(runtimes: list[Runtime], engine: EngineInfo) -> tuple[list[Runtime], list[str]]:
    """Return those of the default runtimes that can pass this engine, and a note on each other."""
    notes = [
        f"{runtime.name} is left out of the default runtimes. {doubt}"
        for runtime in runtimes
        for doubt in runtime.doubts(engine)
    ]
    return [runtime for runtime in runtimes if not runtime.doubts(engine)], notes
