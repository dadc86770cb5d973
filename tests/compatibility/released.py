"""Runs every command on a store and a release that format 1's own code made.

That code comes from git's history. `python -m tests.compatibility.released` runs the commands with
it too, and writes the fields that they print to fields.json.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.cli import enginesmith, enginesmith_json
from tests.support.models import write_adapter, write_model

COMMIT = "7b28b91"
ROOT = Path(__file__).parents[2]
FIELDS = Path(__file__).with_name("fields.json")
RECIPE = """
name: tiny
model: ./model
dtype: float16
tp_size: 2
adapters: {support: ./support}
validate: {runtimes: [%s], suite: none, max_new_tokens: 8, prompts: [Hello there]}
"""
JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}


def extract_released_code(folder):
    """Write that commit's package to `folder`. Returns the environment that runs it."""
    command = ["git", "archive", COMMIT, "enginesmith", "flows", "tasks"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, (
        f"These tests run commit {COMMIT}, which this checkout lacks. Clone with git, or run "
        f"`git fetch --unshallow`. git said: {archive.stderr.decode()}"
    )
    folder.mkdir()
    subprocess.run(["tar", "--extract"], input=archive.stdout, cwd=folder, check=True)
    environment = {"PYTHONPATH": str(folder)}
    where = [sys.executable, "-P", "-c", "import enginesmith; print(enginesmith.__file__)"]
    found = subprocess.check_output(where, env=os.environ | environment, text=True)
    assert found.startswith(str(folder))
    return environment


def publish_and_fetch(folder, environment):
    """Build the recipe into folder/store and fetch it to folder/release. Returns `build`'s JSON."""
    model = write_model(folder / "model")
    write_adapter(folder / "support", model, seed=1)
    write_adapter(folder / "other", model, seed=2)
    (folder / "tiny.yaml").write_text(RECIPE % "triton")
    built = enginesmith_json("build", "tiny.yaml", env=environment, cwd=folder)
    enginesmith("fetch", "tiny", "release", env=environment, cwd=folder)
    return built


def run_every_command(folder, environment, first):
    """What each command prints with --json, by its label. `first` is the published release."""
    (folder / "second.yaml").write_text(RECIPE % "cpp")
    shutil.copytree(folder / "release", folder / "updated")
    wrong_adapter = "--adapter support=./other --runtime python --suite none --prompt Hello"
    commands = {  # a command line, and its exit status if that is not 0
        "init": "init ./model --output starter.yaml",
        "plan on an empty store": "plan tiny.yaml --store ./empty",
        "refusal": ("plan absent.yaml", 2),
        "convert": "convert ./model checkpoint --tp-size 2",
        "convert-lora": "convert-lora ./support packed --model ./model",
        "doctor": "doctor",
        "doctor of a release": "doctor release",
        "bench": "bench release --requests 2 --input-mean 8 --output-mean 4",
        "validate": (f"validate release --model ./model {wrong_adapter} --max-new-tokens 8", 1),
        "fetch": "fetch tiny again",
        "build": "build second.yaml",
        "plan of a published recipe": "plan second.yaml",
        "fetch over a release": "fetch tiny updated",
        "show": f"show tiny@{first}",
        "show of two": f"show tiny@{first} tiny@latest",
        "promote": "promote tiny@latest staging",
        "verify": "verify",
        "rollback": "rollback tiny",
        "revoke": "revoke tiny@staging --reason superseded",
        "list": "list",
        "list of moves": "list --history",
        "gc": "gc --grace-seconds 0",
        "deploy": "deploy",
    }
    printed = {}
    for label, command in commands.items():
        line, status = command if isinstance(command, tuple) else (command, 0)
        printed[label] = enginesmith_json(*line.split(), expect=status, env=environment, cwd=folder)
    return printed


def fields_of(value, path=""):
    """The set of each field's path and JSON type. An array's elements share the path `NAME[]`."""
    found = {(path or ".", JSON_TYPES.get(type(value), "number"))}
    if isinstance(value, dict):
        for key, each in value.items():
            is_a_file = path == ".files" and isinstance(each, dict)  # its name is not a field
            found |= fields_of(each, f"{path}.{'*' if is_a_file else key}")
    elif isinstance(value, list):
        for each in value:
            found |= fields_of(each, f"{path}[]")
    return found


def record():
    from tests.support.environment import SAFE_ENVIRONMENT
    from tests.support.prefect_server import temporary_server

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ.update(SAFE_ENVIRONMENT, ENGINESMITH_TOOLS=str(ROOT / ".cache" / "tools"))
        os.environ.update(ENGINESMITH_HOME=f"{folder}/home", ENGINESMITH_STORE=f"{folder}/store")
        released = extract_released_code(folder / "code")
        with temporary_server(folder) as wait_until_ready:
            wait_until_ready()
            first = publish_and_fetch(folder, released)["release"]
            printed = run_every_command(folder, released, first)
    # A field that is null in one row and has a value in another is recorded with the value's type.
    fields = {
        label: dict(sorted(fields_of(document), key=lambda field: (field[0], field[1] != "null")))
        for label, document in printed.items()
    }
    FIELDS.write_text(json.dumps(fields, indent=1) + "\n")


if __name__ == "__main__":
    record()
