"""Prints the lowest versions that pyproject.toml allows, as requirements for `make lowest`."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement


def requirements(*extras: str) -> list[Requirement]:
    """The requirements of the plain install, and those of these extras."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    optional = [line for extra in extras for line in project["optional-dependencies"][extra]]
    return [Requirement(line) for line in project["dependencies"] + optional]


def pinned_to_floor(requirement: Requirement) -> str:
    """The requirement with exactly the version that its `>=` names."""
    (floor,) = (each.version for each in requirement.specifier if each.operator == ">=")
    return f"{requirement.name}[{','.join(sorted(requirement.extras))}]=={floor}".replace("[]", "")


if __name__ == "__main__":
    # The installed torch stays, because another one is gigabytes to download.
    for each in requirements("pipeline"):
        if each.name != "torch":
            print(pinned_to_floor(each))
