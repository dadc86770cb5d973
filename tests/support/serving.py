"""Triton repositories and clients for tests."""

import json
import queue
import re
import urllib.request

import numpy as np
import pytest

from tests.support.models import write_tokenizer


def set_parameter(repository, model, key, value):
    """Edit a generated repository, as a person filling in templates by hand might."""
    config = repository / model / "config.pbtxt"
    entry = re.compile(rf'(key: "{key}"\s+value {{\s+string_value: )"[^"]*"')
    text, count = entry.subn(lambda m: m[1] + json.dumps(value), config.read_text())
    assert count == 1, f"{model} has no parameter {key}"
    config.write_text(text)


def read_configs(repository):
    from google.protobuf import text_format
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    paths = repository.glob("*/config.pbtxt")
    return {path.parent.name: text_format.Parse(path.read_text(), ModelConfig()) for path in paths}


def parameters(config):
    return {key: value.string_value for key, value in config.parameters.items()}


def described_bundle(root, version="1.2.1", *, dtype="float16", tp_size=1, draft_tp=0, **build):
    """A tensorrt_llm bundle whose engines are only a config.json, with the adapter `support`."""
    from enginesmith.engine.runtime import Bundle

    def describe(folder, tp_size, **changes):
        model = {"dtype": dtype, "vocab_size": 260, "hidden_size": 64, "num_hidden_layers": 2}
        model |= {"intermediate_size": 128, "mapping": {"tp_size": tp_size, "pp_size": 1}}
        flags = {"max_batch_size": 4, "max_input_len": 16, "max_seq_len": 128, "max_num_tokens": 64}
        flags["plugin_config"] = {"lora_plugin": dtype, "use_paged_context_fmha": True}
        flags["lora_config"] = {"lora_target_modules": ["attn_q"], "max_lora_rank": 4}
        config = {"version": version, "pretrained_config": model, "build_config": flags | changes}
        (root / folder).mkdir(parents=True)
        (root / folder / "config.json").write_text(json.dumps(config))

    describe("engine", tp_size, **{"max_draft_len": 4 if draft_tp else 0, **build})
    if draft_tp:
        describe("draft", draft_tp)
    adapter = root / "adapters" / "support"
    adapter.mkdir(parents=True)
    weights = np.full((1, 1, 512), 7, np.uint16).view("V2" if dtype == "bfloat16" else dtype)
    np.save(adapter / "model.lora_weights.npy", weights)
    np.save(adapter / "model.lora_config.npy", np.array([[[1, 0, 4]]], np.int32))
    (root / "tokenizer").mkdir()
    write_tokenizer(root / "tokenizer")
    return Bundle(root)


def open_url(url, fields=None):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return opener.open(url, fields and json.dumps(fields).encode(), timeout=120)


def stream(server, model="ensemble", **fields):
    """The events of /generate_stream."""
    url = f"{server.url}/v2/models/{model}/generate_stream"
    with open_url(url, {"stream": True, **fields}) as response:
        return [json.loads(line[6:]) for line in response if line.startswith(b"data: ")]


def grpc_stream(address, model, hang_up=False, **arrays):
    """The results of one request on a gRPC stream. Raises the server's error."""
    import tritonclient.grpc as grpc
    from tritonclient.utils import np_to_triton_dtype

    inputs = [
        grpc.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
        for name, array in arrays.items()
    ]
    for tensor, array in zip(inputs, arrays.values(), strict=True):
        tensor.set_data_from_numpy(array)
    arrived, results = queue.Queue(), []
    with grpc.InferenceServerClient(
        address, channel_args=[("grpc.enable_http_proxy", 0)]
    ) as client:
        client.start_stream(lambda result, error: arrived.put(error or result))
        client.async_stream_infer(model, inputs, enable_empty_final_response=True)
        while True:
            if isinstance(result := arrived.get(timeout=120), Exception):
                raise result
            if result.get_response().outputs:
                results.append(result)
            if hang_up:
                client.stop_stream(cancel_requests=True)
                return results
            if result.get_response().parameters["triton_final_response"].bool_param:
                return results


@pytest.fixture(scope="session")
def triton_wheel():
    """Fails where Triton cannot be installed, so that a run without it is never green."""
    from enginesmith.serving.installation import install_triton

    return install_triton()
