"""The Jinja environment of the HTML pages, which share the gate report's styles."""

from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined, Template


def page_template(package: str, name: str, **options: Any) -> Template:
    """Load a template from a package. All that it is given is escaped."""
    return Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader("enginesmith.gate.render")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        **options,
    ).get_template(name)
