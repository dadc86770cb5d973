"""The machine that the stand-in pretends to be, and its record of calls."""

import json
import os
import sys
from pathlib import Path


def read_settings():
    return {
        "fault": None,  # one of the names given to `has_fault`
        "flag_changes": {},  # name -> changed fields, or None for a flag that this builder lacks
        "driver": "580.95.05",
        **json.loads(Path(sys.prefix, "standin.json").read_text()),
    }


SETTINGS = read_settings()
VERSION = SETTINGS["version"]
IS_OLD = VERSION.startswith("0.")
HAS_ENGINES = IS_OLD or VERSION < "1.3"

os.environ["OPENBLAS_NUM_THREADS"] = "1"


def gpus():
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return SETTINGS["gpus"]
    return [SETTINGS["gpus"][int(index)] for index in visible.split(",") if index]


def has_fault(name):
    return SETTINGS["fault"] == name


def record(what, **details):
    with Path(sys.prefix, "calls.jsonl").open("a") as file:
        file.write(json.dumps({"what": what, **details}) + "\n")
