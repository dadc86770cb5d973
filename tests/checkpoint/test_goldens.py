"""Checkpoints against the hashes of what TensorRT-LLM's own converter wrote."""

import hashlib
import json

import pytest
from safetensors import deserialize

from enginesmith.checkpoint import convert_checkpoint
from enginesmith.errors import InputError
from enginesmith.model.config import read_model, resolve_dtype
from tests.support.models import FIXTURES

GOLDENS = [json.loads(path.read_text()) for path in sorted((FIXTURES / "golden").glob("*.json"))]


def cases(wanted):
    return [
        pytest.param(
            golden,
            id=golden["case"],
            marks=[pytest.mark.integration] if "hub_id" in golden["source"] else [],
        )
        for golden in GOLDENS
        # `python -m benchmarks.convert` checks the 3.4 GB one.
        if golden["kind"] == "checkpoint" and wanted(golden) and "1.7b" not in golden["case"]
    ]


def convert(golden, out):
    source, arguments = golden["source"], golden["arguments"]
    if "hub_id" in source:
        from enginesmith.sources import local_copy

        weights = golden["outcome"] == "ok"
        model = local_copy(source["hub_id"], "model", revision=source["revision"], weights=weights)
    else:
        model = FIXTURES / source["path"]
    dtype, _ = resolve_dtype(read_model(model), arguments["dtype"])
    out.mkdir()
    convert_checkpoint(model, out, **{**arguments, "dtype": dtype})


@pytest.mark.parametrize("golden", cases(lambda golden: golden["outcome"] == "ok"))
def test_every_tensor_and_config_field_is_upstreams(golden, tmp_path):
    out = tmp_path / "out"
    convert(golden, out)

    config = json.loads((out / "config.json").read_text())
    assert config.pop("sliding_window", None) == (64 if "mistral" in golden["case"] else None)
    assert config == golden["config"]
    assert {path.name for path in out.iterdir()} == {"config.json", *golden["files"]}
    for file, tensors in golden["files"].items():
        found = {
            name: {
                "dtype": tensor["dtype"],
                "shape": tensor["shape"],
                "sha256": hashlib.sha256(tensor["data"]).hexdigest(),
            }
            for name, tensor in deserialize((out / file).read_bytes())
        }
        assert found == {name: entry for name, entry in tensors.items() if "derived" not in entry}


@pytest.mark.parametrize("golden", cases(lambda golden: golden["outcome"] != "ok"))
def test_what_upstream_refuses_or_gets_wrong_is_refused(golden, tmp_path):
    with pytest.raises(InputError, match="Sizes that work: 1, "):
        convert(golden, tmp_path / "out")
    assert not any((tmp_path / "out").iterdir())
