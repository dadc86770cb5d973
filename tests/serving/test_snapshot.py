"""A server's view of its release, while fetches replace it."""

import os
import shutil

import pytest

from enginesmith.errors import InputError
from enginesmith.serving.snapshot import snapshot

FILES = ("manifest.json", "tokenizer/config.json", "engine/rank0.engine", "adapters/a/weights.npy")


def fetch(dest, content):
    shutil.rmtree(dest, ignore_errors=True)
    for name in (*FILES, f"engine/only in {content}"):
        (dest / name).parent.mkdir(parents=True, exist_ok=True)
        (dest / name).write_text(content)


def contents(release):
    return [path.read_text() for path in release.root.rglob("*") if path.is_file()]


def test_it_outlives_the_files_that_it_was_taken_of(tmp_path):
    fetch(tmp_path / "dest", "old")
    with snapshot(tmp_path / "dest", tmp_path / "out") as release:
        fetch(tmp_path / "dest", "new")
        assert contents(release) == ["old"] * 5


@pytest.mark.parametrize("opened", range(1, 6))
def test_a_fetch_while_it_is_taken_gives_one_whole_release(tmp_path, monkeypatch, opened):
    real_open, calls = os.open, []

    def open_during_a_fetch(*arguments, **options):
        calls.append(arguments)
        if len(calls) == opened + 1:
            fetch(tmp_path / "dest", "new")
        return real_open(*arguments, **options)

    fetch(tmp_path / "dest", "old")
    monkeypatch.setattr(os, "open", open_during_a_fetch)
    with snapshot(tmp_path / "dest", tmp_path / "out") as release:
        assert contents(release) == ["new"] * 5


def test_a_missing_file_is_named(tmp_path):
    fetch(tmp_path / "dest", "old")
    (tmp_path / "dest/engine/rank1.engine").symlink_to("nowhere")
    with (
        pytest.raises(InputError, match=r"rank1\.engine"),
        snapshot(tmp_path / "dest", tmp_path / "o"),
    ):
        pass
