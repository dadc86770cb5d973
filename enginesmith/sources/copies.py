"""Sources for commands that take one directly, without a recipe."""

import atexit
import shutil
import tempfile
from pathlib import Path

from enginesmith.errors import InputError
from enginesmith.files import read_text
from enginesmith.sources.companions import unused_file_warnings
from enginesmith.sources.locations import Kind, Reference


def local_copy(
    source: str,
    kind: Kind,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    weights: bool = True,
) -> Path:
    """A local folder that any library can read, valid until this process ends."""
    reference = Reference(kind, source, revision, subfolder).located(Path.cwd())
    if reference.scheme == "folder" and _is_clean(folder := Path(str(reference)), kind):
        return folder

    from enginesmith.sources.files import SourceFiles

    files = SourceFiles.open(reference)
    folder = Path(tempfile.mkdtemp(prefix=f"enginesmith-{kind}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    files.link_into(folder, weights=weights)
    return folder


def source_warnings(
    source: str, kind: Kind, *, revision: str | None = None, subfolder: str | None = None
) -> list[str]:
    """Warnings about the files of a source that `local_copy` leaves out or nothing reads."""
    reference = Reference(kind, source, revision, subfolder).located(Path.cwd())
    if reference.scheme == "folder":
        return unused_file_warnings(reference, [p.name for p in Path(str(reference)).iterdir()])

    from enginesmith.sources.files import SourceFiles

    return list(SourceFiles.open(reference).source.warnings)


def _is_clean(folder: Path, kind: Kind) -> bool:
    # transformers silently applies an adapter that it finds in a model's folder.
    if kind == "model" and (folder / "adapter_config.json").exists():
        return False
    texts = (*folder.glob("*.json"), *folder.glob("*.jinja"))
    try:  # transformers and PEFT read plain UTF-8 only
        return all(read_text(p, p.stat().st_size).encode() == p.read_bytes() for p in texts)
    except (InputError, OSError):
        return False
