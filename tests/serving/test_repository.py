import ast
import csv
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from tritonclient.grpc.model_config_pb2 import DataType

from enginesmith.errors import InputError
from enginesmith.serving.paths import render_repository
from enginesmith.serving.repository import task_id, write_template
from enginesmith.serving.settings import ServingSettings
from tests.support.models import FIXTURES
from tests.support.serving import described_bundle, parameters, read_configs

CONTRACT = list(csv.DictReader((FIXTURES / "triton-contract.csv").read_text().splitlines()))
# The contracts of the releases between 0.19 and 1.2 lie somewhere between those two.
VERSIONS = {f"{series}.0": {series} for series in ("0.16", "0.17", "0.18", "0.19", "1.2")} | {
    version: {"0.19", "1.2"} for version in ("0.20.0", "0.21.0", "1.0.0", "1.1.0")
}
VERSIONS["0.16.0.dev2024121000"] = {"0.16"}
NOT_FOR_TEXT_DECODERS = {"decoder_text_input", "prompt_table_extra_id"}


def contract(version, model, kind):
    rows = [row for row in CONTRACT if (row["model"], row["kind"]) == (model, kind)]
    return {row["name"]: row for row in rows if VERSIONS[version] & set(row["versions"].split())}


def configs_of(bundle, draft_tokens=0, **settings):
    out = bundle.triton_template_dir
    write_template(bundle, ServingSettings(**settings), out, draft_tokens=draft_tokens)
    return read_configs(out)


def assert_fits(tensor, row):
    assert row["dtype"] in ("any", DataType.Name(tensor.data_type)[5:]), tensor.name
    assert "x".join(map(str, tensor.dims)) == row["dims"], tensor.name


@pytest.mark.parametrize("version", VERSIONS)
def test_engine_models_keep_to_the_backends_contract(tmp_path, version):
    configs = configs_of(described_bundle(tmp_path, version, draft_tp=1), kv_cache_max_tokens=999)
    inputs, outputs, keys = (
        contract(version, "tensorrt_llm", kind) for kind in ("input", "output", "parameter")
    )
    for config in (configs["tensorrt_llm"], configs["tensorrt_llm_draft"]):
        assert config.backend == "tensorrtllm"
        assert config.HasField("dynamic_batching")
        for tensor in config.input:
            assert_fits(tensor, inputs[tensor.name])
            flags = {
                "required": not tensor.optional,
                "ragged": tensor.allow_ragged_batch,
                "scalar": tensor.HasField("reshape"),
            }
            expected = set(inputs[tensor.name]["flags"].split())
            assert {flag for flag, on in flags.items() if on} == expected, tensor.name
        for tensor in config.output:
            assert_fits(tensor, outputs[tensor.name])
        required = {key for key, row in keys.items() if row["flags"] == "required"}
        assert required <= set(config.parameters) <= set(keys)


@pytest.mark.parametrize("version", VERSIONS)
def test_existing_clients_find_upstreams_tensors(tmp_path, version):
    configs = configs_of(described_bundle(tmp_path, version))
    for config in (configs["ensemble"], configs["tensorrt_llm_bls"]):
        for kind, tensors in (("input", config.input), ("output", config.output)):
            ours = {tensor.name: tensor for tensor in tensors}
            for name, row in contract(version, "ensemble", kind).items():
                in_all = VERSIONS[version] <= set(row["versions"].split())
                if in_all and name not in NOT_FOR_TEXT_DECODERS:
                    assert_fits(ours[name], row)
    forwarded = json.loads(parameters(configs["tensorrt_llm_bls"])["engine_inputs"])
    known = contract(version, "tensorrt_llm", "input")
    for names in (("min_length", "min_tokens"), ("random_seed", "seed")):
        for name in names:
            assert {to for source, to in forwarded if source == name} == known.keys() & names


def test_values_come_from_the_engine_the_tokenizer_and_the_recipe(tmp_path):
    bundle = described_bundle(tmp_path, dtype="bfloat16")
    configs = configs_of(bundle, streaming=False, kv_cache_fraction=0.7, kv_cache_reuse=True)
    before, engine = parameters(configs["preprocessing"]), parameters(configs["tensorrt_llm"])
    assert (before["end_ids"], before["pad_id"]) == ("[2, 3]", "0")
    assert (before["max_input_len"], before["max_seq_len"]) == ("64", "128")
    assert engine["kv_cache_free_gpu_mem_fraction"] == "0.7"
    assert engine["enable_kv_cache_reuse"] == "true"
    assert engine["lora_cache_max_adapter_size"] == "4"
    assert int(engine["lora_cache_host_memory_bytes"]) >= 8 * 2 * 512 * 2
    for name in ("ensemble", "tensorrt_llm_bls", "tensorrt_llm"):
        (weights,) = (tensor for tensor in configs[name].input if tensor.name == "lora_weights")
        assert DataType.Name(weights.data_type) == "TYPE_BF16"
        assert not configs[name].model_transaction_policy.decoupled


def test_chunked_context_lifts_the_prompt_limit(tmp_path):
    configs = configs_of(described_bundle(tmp_path), chunked_context=True)
    assert parameters(configs["preprocessing"])["max_input_len"] == "127"
    assert parameters(configs["tensorrt_llm"])["enable_chunked_context"] == "true"


def test_a_draft_shares_the_gpu_and_its_room_is_not_offered_to_clients(tmp_path):
    configs = configs_of(described_bundle(tmp_path, draft_tp=1), draft_tokens=3)
    for name in ("tensorrt_llm", "tensorrt_llm_draft"):
        assert parameters(configs[name])["kv_cache_free_gpu_mem_fraction"] == "0.4"
        assert parameters(configs[name])["enable_kv_cache_reuse"] == "true"
    assert parameters(configs["preprocessing"])["max_seq_len"] == "124"
    assert json.loads(parameters(configs["tensorrt_llm_bls"])["draft_limits"])["tokens"] == 3


def test_a_target_without_room_for_its_draft_is_refused(tmp_path):
    with pytest.raises(InputError, match="max_draft_len 5"):
        configs_of(described_bundle(tmp_path, draft_tp=1), draft_tokens=5)


@pytest.mark.parametrize(
    "name",
    ["a b", 'it\'s "x"', "é模型", "back\\slash\\1", "new\nline", "${x} } # in the release: y"],
)
def test_any_path_is_rendered_exactly_and_can_be_rendered_again(tmp_path, name):
    bundle = described_bundle(tmp_path / "bundle", draft_tp=1)
    configs_of(bundle)
    source = bundle.triton_template_dir
    for step in ("first", "moved"):
        root, out = tmp_path / step / name, tmp_path / f"{step}-triton"
        render_repository(source, out, root)
        configs, source = read_configs(out), out
        assert parameters(configs["tensorrt_llm"])["gpt_model_path"] == str(root / "engine")
        assert parameters(configs["tensorrt_llm_draft"])["gpt_model_path"] == str(root / "draft")
        assert parameters(configs["tensorrt_llm_bls"])["adapters_dir"] == str(root / "adapters")
        assert all((out / model / "1").is_dir() for model in configs)


def test_a_path_that_is_not_utf8_is_refused(tmp_path):
    with pytest.raises(InputError, match="UTF-8"):
        render_repository(tmp_path, tmp_path / "out", tmp_path / os.fsdecode(b"\xff"))


def test_the_template_does_not_depend_on_where_it_was_made(tmp_path):
    def files(name):
        bundle = described_bundle(tmp_path / name, draft_tp=1)
        configs_of(bundle)
        root = bundle.triton_template_dir
        return {p.relative_to(root): p.read_bytes() for p in root.rglob("*") if p.is_file()}

    assert files("here") == files("there")


def test_task_ids_follow_content(tmp_path):
    first, second = (described_bundle(tmp_path / name).adapters["support"] for name in "ab")
    assert task_id(first) == task_id(second) < 2**53
    np.save(second / "model.lora_weights.npy", np.ones((1, 1, 512), np.float16))
    assert task_id(first) != task_id(second)


def test_models_for_nvidias_image_need_only_numpy_and_tokenizers(tmp_path):
    bundle = described_bundle(tmp_path, draft_tp=1)
    configs_of(bundle)
    imported = set()
    for path in bundle.triton_template_dir.glob("*/1/serving_models/*.py"):
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 10))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level:
                assert path.with_stem(node.module).exists()
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    outside = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names
    assert outside == {"numpy", "tokenizers", "triton_python_backend_utils"}


@pytest.mark.integration
def test_fetching_and_planning_import_nothing_heavy():
    code = (
        "import sys; from enginesmith.serving import drafts, paths, server, settings;"
        "print({'torch', 'transformers', 'numpy', 'tritonclient'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
