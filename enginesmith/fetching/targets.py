"""Which of a channel's releases this machine can load."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from enginesmith import machine
from enginesmith.errors import InputError
from enginesmith.gpus import GIB, find_gpu
from enginesmith.machine import CPU_LEVELS, BackendName, Gpu, Target
from enginesmith.registry.catalog import Release, describe_target
from enginesmith.registry.manifest import Manifest
from enginesmith.registry.references import ReleaseReference, short


@dataclass(frozen=True)
class Machine:
    """Where the engine will run. What is not known is not compared."""

    gpus: tuple[Gpu, ...]
    cpu_levels: tuple[str, ...]
    versions: dict[str, str | None]
    """Of each toolchain, and of `tensorrt`."""
    stated_gpu: str | None = None
    stated_version: str | None = None
    stated_backend: BackendName | None = None
    stated_count: int | None = None

    @classmethod
    def detect(
        cls,
        gpu: str | None = None,
        version: str | None = None,
        backend: BackendName | None = None,
        count: int | None = None,
    ) -> "Machine":
        """This machine, or the one described, for a fetch that runs somewhere else."""
        gpus = [] if gpu else machine.local_gpus()
        with suppress(InputError):  # any other name is compared as it was written
            kind = find_gpu(gpu or "")
            gpus = [Gpu(kind.name, kind.name, int(kind.memory_gib * GIB), kind.sm, "")]
        names = ("torch", "tensorrt_llm", "tensorrt")
        return cls(
            gpus=tuple(gpus),
            cpu_levels=() if gpu else tuple(machine.local_cpu_levels()),
            versions={} if version else {name: machine.installed_version(name) for name in names},
            stated_gpu=gpu,
            stated_version=version,
            stated_backend=backend,
            stated_count=count,
        )

    def devices(self, target: Target) -> tuple[str, ...]:
        """What the target's device is compared with, the best last."""
        if self.stated_gpu in CPU_LEVELS:
            levels = list(CPU_LEVELS)
            return tuple(levels[: levels.index(self.stated_gpu) + 1])
        gpus = tuple(dict.fromkeys(gpu.name_for(target.gpu) for gpu in self.gpus))
        if self.stated_gpu:
            return gpus or (self.stated_gpu,)
        return self.cpu_levels if _is_cpu(target.gpu) else gpus

    def count(self, target: Target) -> int | None:
        """How many of the target's GPUs it has. None if that is not known, or is no matter."""
        if _is_cpu(target.gpu):
            return None
        if self.stated_count or self.stated_gpu or not self.gpus:
            return self.stated_count
        count = sum(gpu.matches(target.gpu) for gpu in self.gpus)
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")  # NVML lists the hidden ones too
        return min(count, len(visible.split(","))) if visible else count

    def objections(self, target: Target, ranks: int | None = None) -> list[str]:
        """Why an engine for this target, which takes `ranks` GPUs, will not load."""
        found = []
        if (devices := self.devices(target)) and target.gpu not in devices:
            have = devices[-1] if _is_cpu(devices[-1]) else ", ".join(devices)
            side = "you stated" if self.stated_gpu else "this machine has"
            found.append(f"it is built for {target.gpu}, and {side} {have}")
        elif ranks and (count := self.count(target)) is not None and count < ranks:
            side = "you stated" if self.stated_count else "this machine has"
            found.append(f"it needs {ranks} GPUs, and {side} {count}")
        version = self.stated_version or self.versions.get(target.toolchain)
        if version and not _same_version(version, target.version):
            side = "you stated" if self.stated_version else "this machine has"
            found.append(f"it needs {target.toolchain} {target.version}, and {side} {version}")
        if not target.has_backend(self.stated_backend):
            has = "an engine" if target.has_engine else "no engine"
            found.append(f"it has {has}, and you stated the backend {self.stated_backend}")
        return found


def mismatches(manifest: Manifest, here: Machine) -> list[str]:
    """Why the release will not load, each reason with both sides."""
    found = here.objections(manifest.target, manifest.ranks if manifest.variant else None)
    built, installed = manifest.environment.get("tensorrt"), here.versions.get("tensorrt")
    uses_tensorrt = manifest.target.toolchain == "tensorrt_llm"
    if uses_tensorrt and built and installed and not _same_version(str(built), installed):
        found.append(f"it needs TensorRT {built}, and this machine has {installed}")
    return found


def check_loads(manifest: Manifest, here: Machine) -> None:
    if reasons := mismatches(manifest, here):
        label = describe_target(manifest.target, manifest.variant)
        raise _refusal(f"{manifest.name}@{short(manifest.id)}", [(label, reasons)])


def choose(reference: ReleaseReference, releases: Sequence[Release], here: Machine) -> Release:
    """Return the first variant that this machine can run, built for the target that suits it best.

    GPUs are counted only to choose among variants. A lone engine may be fetched for other machines.
    """
    counts = any(release.variant for release in releases)
    reasons = {r: here.objections(r.target, r.ranks if counts else None) for r in releases}
    if not (fitting := [release for release in releases if not reasons[release]]):
        raise _refusal(str(reference), [(r.label, why) for r, why in reasons.items()])
    # A device that is known to be here comes before one of which nothing is known.
    known = [release for release in fitting if here.devices(release.target)]
    if not known and len({release.target.gpu for release in fitting}) > 1:
        raise _undecided(reference, fitting)
    variant = (known or fitting)[0].variant
    fitting = [release for release in fitting if release.variant == variant]

    def is_named(device: str) -> bool:
        """A build for this very GPU is better than one for any GPU of its description."""
        return any(gpu.name == device for gpu in here.gpus)

    def preference(release: Release) -> tuple[bool, int]:
        devices, device = here.devices(release.target), release.target.gpu
        if not devices:
            return False, -1
        return (False, devices.index(device)) if _is_cpu(device) else (True, is_named(device))

    top = max(map(preference, fitting))
    best = [release for release in fitting if preference(release) == top]
    # A channel that gains a release without an engine must not move those who fetch its twin.
    best = [release for release in best if release.target.has_engine] or best
    version_known = here.stated_version or here.versions.get(best[0].target.toolchain)
    if len(best) > 1 or (not version_known and len({r.target.version for r in fitting}) > 1):
        raise _undecided(reference, fitting)
    return best[0]


def _undecided(reference: ReleaseReference, releases: Sequence[Release]) -> InputError:
    targets = "; ".join(release.label for release in releases)
    variant = ", or name a --variant" if any(release.variant for release in releases) else ""
    return InputError(
        f"{reference} has releases for several targets, and this machine does not tell which "
        f"is meant: {targets}. State it with --gpu and --toolchain-version{variant}."
    )


def _refusal(what: str, reasons: Sequence[tuple[str, list[str]]]) -> InputError:
    lines = "".join(f"\n  {target}: {'; '.join(why)}" for target, why in reasons)
    return InputError(
        f"{what} will not load here.{lines}\nAsk its publisher for a matching build or, if it "
        "will run elsewhere, describe that machine with --gpu, --gpus and --toolchain-version."
    )


def _is_cpu(device: str) -> bool:
    return device.startswith("cpu-")


def _same_version(one: str, other: str) -> bool:
    try:
        return Version(Version(one).public) == Version(Version(other).public)
    except InvalidVersion:
        return one == other
