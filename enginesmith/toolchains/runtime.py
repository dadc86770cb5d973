"""The import path under which programs first got these names from `enginesmith.engine.runtime`."""

from enginesmith.engine.runtime import Bundle, Request

__all__ = ["Bundle", "Request"]
