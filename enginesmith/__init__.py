"""Build, validate and publish TensorRT-LLM engines from a recipe."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from enginesmith.fetching.fetch import fetch

__all__ = ["fetch"]


def __getattr__(name: str) -> Any:
    # Imported on first use: rank processes and Triton load this package without its dependencies.
    if name == "fetch":
        from enginesmith.fetching.fetch import fetch

        return fetch
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
