"""Points a Triton repository at the folder where its release lies. Standard library only."""

import os
import re
import shutil
from pathlib import Path

from enginesmith.errors import InputError

# The comment keeps the relative path, so that a rendered repository can be rendered again.
_PATH_LINE = re.compile(
    r'^parameters \{ key: "(?P<key>\w+)" .* # in the release: (?P<folder>\w+)$', re.MULTILINE
)


def path_parameter(key: str, folder: str, root: Path = Path()) -> str:
    """A line of config.pbtxt that names one of the release's folders."""
    value = "".join(
        chr(byte) if 32 <= byte < 127 and chr(byte) not in "\"'\\" else f"\\{byte:03o}"
        for byte in os.fsencode(root / folder)
    )
    entry = f'key: "{key}" value {{ string_value: "{value}" }}'
    return f"parameters {{ {entry} }}  # in the release: {folder}"


def render_repository(template_dir: Path, out: Path, serving_root: Path) -> None:
    """Copy a repository to `out`, for a release that will be served from `serving_root`."""
    root = serving_root.absolute()
    try:
        os.fsencode(root).decode()
    except UnicodeDecodeError:
        raise InputError(f"Triton needs a UTF-8 path, not {root!a}. Choose another.") from None
    for folder, subfolders, files in os.walk(template_dir, followlinks=True):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        target = out / Path(folder).relative_to(template_dir)
        target.mkdir(parents=True, exist_ok=True)
        for name in files:
            shutil.copyfile(Path(folder, name), target / name)
    for config in out.glob("*/config.pbtxt"):
        text = config.read_text(encoding="utf-8")
        text = _PATH_LINE.sub(lambda line: path_parameter(line["key"], line["folder"], root), text)
        config.write_text(text, encoding="utf-8")
        # Triton wants a version folder even for an ensemble, and stores keep no empty folders.
        (config.parent / "1").mkdir(exist_ok=True)
