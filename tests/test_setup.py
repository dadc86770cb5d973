"""A first `make install` on machines as they are, and the versions that pyproject.toml allows."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from infra.lowest import pinned_to_floor, requirements
from tests.support.models import write_tokenizer

ROOT = Path(__file__).parent.parent


@pytest.fixture
def checkout(tmp_path):
    """The Makefile, and a project whose install fails at once: it is reached, but costs nothing."""
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / "constraints.txt").write_text("not a requirement")
    return tmp_path


def make_install(checkout, python):
    command = ["make", "install", f"PYTHON={python}"]
    environment = {"PATH": os.defpath, "PIP_NO_INDEX": "1"}
    return subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)


@pytest.mark.integration
def test_a_python_without_venv_is_named_and_leaves_nothing_behind(checkout):
    # Without python3-venv, Debian's Python makes the folder, and fails before it has put pip there.
    python = checkout / "python-without-venv"
    python.write_text(f'#!/bin/sh\n"{sys.executable}" "$@" --without-pip\nexit 1\n')
    python.chmod(0o755)
    assert "install python3-venv" in make_install(checkout, python).stderr
    assert not (checkout / ".venv").exists()


@pytest.mark.integration
def test_a_half_made_venv_is_made_again(checkout):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", checkout / ".venv"], check=True)
    assert "Invalid requirement" in make_install(checkout, sys.executable).stderr  # pip ran


def test_every_dependency_has_a_floor():
    for requirement in requirements("pipeline"):
        assert pinned_to_floor(requirement).partition("==")[2] in requirement.specifier


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("typer", "0.15.1"),  # with today's click, --help crashes
        ("typer", "0.16.0"),  # with today's click, it lets a required argument be left out
        ("transformers", "5.17.0"),  # from here to 5.21, it fails the test below
        ("transformers", "5.21.0"),
        ("accelerate", "1.0.0"),  # transformers ignores it, so the reference does not load
    ],
)
def test_a_version_that_is_known_to_fail_is_not_allowed(name, version):
    (requirement,) = (each for each in requirements("pipeline") if each.name == name)
    assert version not in requirement.specifier


@pytest.mark.integration
def test_a_byte_level_tokenizer_that_calls_itself_llamas_keeps_its_spaces(tmp_path):
    """DeepSeek's models, and those distilled from them, ship such a tokenizer."""
    from enginesmith.model.tokens import load_tokens

    write_tokenizer(tmp_path)
    config = tmp_path / "tokenizer_config.json"
    named = json.loads(config.read_text()) | {"tokenizer_class": "LlamaTokenizerFast"}
    config.write_text(json.dumps(named))
    tokenizer = load_tokens(tmp_path).tokenizer
    ids = tokenizer.encode("is the sky blue", add_special_tokens=False)
    assert tokenizer.decode(ids) == "is the sky blue"
