"""Which edits of the serving code make a new release."""

import ast
import shutil
from pathlib import Path

import pytest

from enginesmith import serving
from enginesmith.serving.digest import code_digest


@pytest.fixture
def package(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(Path(serving.__file__).parent, tmp_path / "serving", ignore=ignored)


def test_comments_docstrings_annotations_and_formatting_do_not_count(package):
    for path in package.rglob("*.py"):
        reformatted = ast.unparse(ast.parse(path.read_bytes())).replace("-> None", "-> object")
        path.write_text(f'"""More."""\n{reformatted}  # a comment\n', "utf-8", newline="\r\n")
    assert code_digest(package) == code_digest()


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("configs.py", '"add_special_tokens": True', '"add_special_tokens": None'),
        ("models/protocol.py", "NO_END_ID = -1", "NO_END_ID = -1.0"),
        ("models/text.py", "ids[1:]", "ids[:1]"),
    ],
)
def test_a_change_of_behaviour_counts(package, name, old, new):
    (package / name).write_text((package / name).read_text("utf-8").replace(old, new), "utf-8")
    assert code_digest(package) != code_digest()


def test_fields_that_a_newer_python_adds_do_not_count(monkeypatch):
    before = code_digest()
    monkeypatch.setattr(ast.FunctionDef, "_fields", (*ast.FunctionDef._fields, "added"))
    monkeypatch.setattr(ast.FunctionDef, "added", [], raising=False)
    assert code_digest() == before
