"""The recipe's `serving` section."""

from enginesmith.values import Section


class ServingSettings(Section):
    streaming: bool = False
