"""What a user writes to name a source."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Literal

from enginesmith.errors import InputError

Kind = Literal["model", "adapter"]
Scheme = Literal["folder", "s3", "hub", "store"]

STORE_PREFIX = "store:"
"""Names what `build --remote` uploaded."""

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


@dataclass(frozen=True)
class Reference:
    kind: Kind
    location: str
    revision: str | None = None
    subfolder: str | None = None

    def __str__(self) -> str:
        return f"{self.location.rstrip('/')}/{self.subfolder}" if self.subfolder else self.location

    @property
    def scheme(self) -> Scheme:
        """Of a located reference, whose folder is absolute."""
        prefixes: dict[str, Scheme] = {"/": "folder", "s3://": "s3", STORE_PREFIX: "store"}
        return next((s for start, s in prefixes.items() if self.location.startswith(start)), "hub")

    def located(self, base: Path) -> "Reference":
        """An existing folder, starting at `base`, else an s3:// prefix or a Hub id."""
        return replace(self, location=self._location(base), subfolder=self._subfolder())

    def _location(self, base: Path) -> str:
        if self.scheme in ("s3", "store"):
            return self.location
        path = base / os.path.expanduser(self.location)  # noqa: PTH111 - never raises
        if os.path.isdir(path):  # noqa: PTH112 - never raises
            return str(path.resolve())
        if os.path.isfile(path):  # noqa: PTH113 - never raises
            raise InputError(f"The {self.kind} {path} is a file. Give the folder that holds it.")
        if _HUB_ID.fullmatch(self.location):
            return self.location
        if "://" in self.location:
            raise InputError(
                f"The {self.kind} '{self.location}' is a URL. Give a folder, an s3:// prefix, or "
                "a Hub id such as HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        raise InputError(
            f"The {self.kind} folder {path} does not exist. Check the path: a relative one "
            f"starts at {base}."
        )

    def _subfolder(self) -> str | None:
        path = PurePosixPath(self.subfolder or "")
        if path.is_absolute() or ".." in path.parts:
            raise InputError(f"subfolder '{path}' must lie inside {self.location}. Remove '..'.")
        return str(path) if path.parts else None
