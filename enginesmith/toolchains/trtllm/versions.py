"""Which versions of TensorRT-LLM can be built for."""

from packaging.version import InvalidVersion, Version

from enginesmith.errors import InputError
from enginesmith.toolchains.flags.table import NEWEST, OLDEST, Series

_RANGE = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
_LAST_BEFORE_1_0 = (0, 21)


def exact_version(written: str) -> str:
    """One spelling for each version: 1.2 and v1.2.0 are both 1.2.0."""
    try:
        version = Version(written)
    except InvalidVersion:
        raise InputError(
            f"{written!r} is not a version of TensorRT-LLM. Give an exact one, such as 1.2.1."
        ) from None
    suffix = version.public.removeprefix(version.base_version)
    return f"{version.major}.{version.minor}.{version.micro}{suffix}"


def series_of(version: str) -> Series:
    parsed = Version(version)
    return parsed.major, parsed.minor


def builds_engines(version: str) -> bool:
    """Return whether this version still has trtllm-build."""
    return series_of(version) <= NEWEST


def supported_version(written: str | None) -> str:
    if written is None:
        raise InputError(
            "toolchain: tensorrt_llm needs an exact `version`, such as 1.2.1, because an engine "
            "loads only in the version that built it."
        )
    version = exact_version(written)
    series = series_of(version)
    if not builds_engines(version):
        raise InputError(
            f"TensorRT-LLM {version} cannot build engines: 1.3 removed trtllm-build and runs "
            "Hugging Face weights directly. Add `backend: pytorch` under `toolchain` for a release "
            f"without an engine, or use a version from {_RANGE}, such as 1.2.1."
        )
    if series < OLDEST or _LAST_BEFORE_1_0 < series < (1, 0):
        raise InputError(
            f"TensorRT-LLM {version} is not supported. Use a version from {_RANGE}; flags in "
            "older spellings are translated."
        )
    return version
