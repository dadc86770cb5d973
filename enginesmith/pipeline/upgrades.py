"""Tells a change that a person made from one that an upgrade of enginesmith brought."""

from collections.abc import Mapping
from typing import Any

from enginesmith.registry.compare import changes

_OWN_VERSIONS = ("judge", "code")


def same_but_for_upgrade(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Return whether two sets of stage inputs differ only in our own versions and new settings."""

    def is_ours(path: tuple[str, ...], before: Any, after: Any) -> bool:
        is_setting = path[0] == "benchmark" or path[1:2] in (("suite",), ("serving",))
        return is_setting and (path[-1] in _OWN_VERSIONS or before is None or after is None)

    return all(is_ours(*change) for change in changes(old, new))
