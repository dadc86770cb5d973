"""Releases and the channels that point at them."""

from enginesmith.registry.catalog import Outcome, Revocation
from enginesmith.registry.compare import differences
from enginesmith.registry.manifest import Details, Manifest
from enginesmith.registry.references import check_channel
from enginesmith.registry.registry import Registry

__all__ = [
    "Details",
    "Manifest",
    "Outcome",
    "Registry",
    "Revocation",
    "check_channel",
    "differences",
]
