"""Packed adapters against the hashes of what TensorRT-LLM's own script wrote."""

import hashlib
import json
import shutil

import numpy as np
import pytest

from enginesmith.lora import convert_adapter
from enginesmith.model.config import read_model
from tests.support.models import FIXTURES


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("golden/lora-*")), ids=lambda path: path.stem)
def test_arrays_are_upstreams(path, tmp_path):
    golden = json.loads(path.read_text())
    adapter = shutil.copytree(FIXTURES / golden["source"]["path"], tmp_path / "adapter")
    if golden["outcome"] == "upstream_defect":
        # Upstream's one mistake is to ignore alpha_pattern, so it is right without one.
        config = json.loads((adapter / "adapter_config.json").read_text())
        (adapter / "adapter_config.json").write_text(json.dumps({**config, "alpha_pattern": {}}))
    model = read_model(FIXTURES / golden["source"]["base_model"])

    convert_adapter(adapter, tmp_path, model=model, dtype=golden["arguments"]["storage_type"])

    for name, expected in golden["files"].items():
        array = np.load(tmp_path / name)
        digest = hashlib.sha256(array.tobytes()).hexdigest()
        assert {"dtype": array.dtype.str, "shape": list(array.shape), "sha256": digest} == expected
