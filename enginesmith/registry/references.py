"""How people name a release: NAME, NAME@CHANNEL or NAME@RELEASE."""

import re
from dataclasses import dataclass

from enginesmith.errors import InputError
from enginesmith.values import check_name

DEFAULT_CHANNEL = "latest"
_RELEASE_ID = re.compile(r"[0-9a-f]{6,}")


def check_channel(channel: str) -> str:
    if _RELEASE_ID.fullmatch(channel):
        raise InputError(
            f"The channel {channel!r} looks like a release id (six or more hexadecimal digits). "
            "Choose another, such as 'staging'."
        )
    return check_name(channel, "channel")


def short(release_id: str) -> str:
    return release_id[:12]


@dataclass(frozen=True)
class ReleaseReference:
    """A name, and which of its releases is meant."""

    name: str
    selector: str
    """A channel, or a release id or the start of one."""
    variant: str | None = None

    @classmethod
    def parse(cls, text: str, variant: str | None = None) -> "ReleaseReference":
        name, at, selector = text.partition("@")
        check_name(name, "name")
        selector = check_name(selector, "channel or release") if at else DEFAULT_CHANNEL
        return cls(name, selector, variant)

    @property
    def is_release(self) -> bool:
        return bool(_RELEASE_ID.fullmatch(self.selector))

    def __str__(self) -> str:
        return f"{self.name}@{short(self.selector) if self.is_release else self.selector}"
