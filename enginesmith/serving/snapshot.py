"""Keeps a release's files as they are, whatever is fetched into its folder later."""

import os
import resource
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from enginesmith.engine.runtime import SERVE_FOLDER, WEIGHTS_FOLDER, Bundle
from enginesmith.errors import InputError
from enginesmith.registry.manifest import MANIFEST_FILE, TRITON_FOLDER, TRITON_TEMPLATE_FOLDER

_OPEN_FILES = 65536  # the usual 1024 are too few for a few hundred adapters
_SERVED_FOLDERS = (
    "engine",
    "draft",
    WEIGHTS_FOLDER,
    SERVE_FOLDER,
    "adapters",
    "tokenizer",
    TRITON_FOLDER,
    TRITON_TEMPLATE_FOLDER,
)


@contextmanager
def snapshot(release_dir: Path, out: Path) -> Iterator[Bundle]:
    """Lay the release out in `out`, as links to files that this process holds open.

    Fetch replaces files and never rewrites one, so an open file keeps its bytes. Unlike hard links
    or copies, this costs nothing for a read-only release on another filesystem.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    while True:
        with ExitStack() as held:
            try:
                is_whole = _link_release(release_dir, out, held)
            except OSError as error:
                raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
            if is_whole:
                yield Bundle(out)
                return
        shutil.rmtree(out)


def _link_release(root: Path, out: Path, held: ExitStack) -> bool:
    """Return False if a fetch swapped releases meanwhile, which gives every folder a new inode."""
    descriptors = Path("/proc/self/fd").resolve()

    def hold(path: Path) -> int:
        descriptor = os.open(path, os.O_RDONLY)
        held.callback(os.close, descriptor)
        return descriptor

    def is_same_release() -> bool:
        return os.path.samestat(os.fstat(held_folder), folder.stat())

    out.mkdir()
    folder = root / ("engine" if Bundle(root).has_engine else SERVE_FOLDER)
    held_folder = hold(folder)
    try:
        for path in _served_files(root):
            link = out / path.relative_to(root)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(descriptors / str(hold(path)))
    except FileNotFoundError:
        if is_same_release():
            raise
    return is_same_release()


def _served_files(root: Path) -> Iterator[Path]:
    yield from root.glob(MANIFEST_FILE)
    for name in _SERVED_FOLDERS:
        for folder, _, files in os.walk(root / name, followlinks=True):
            yield from (Path(folder, file) for file in files)
