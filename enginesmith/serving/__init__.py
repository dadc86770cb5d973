"""Triton: the model repository, its server, and the runtime that validates it."""

from enginesmith.serving.installation import why_unavailable

available = why_unavailable  # the name that it was released under

__all__ = ["available", "why_unavailable"]
