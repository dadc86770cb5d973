"""Real llama.cpp: writes GGUF files of a Llama and its adapters, and serves them on loopback."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from functools import cache

import httpx


def read_weights(path):
    from safetensors.torch import load_file

    return {name: tensor.float().numpy() for name, tensor in load_file(path).items()}


def stored_form(name, weight, config):
    """Return a tensor's GGUF name and values. llama.cpp rotates neighbours, not halves."""
    import gguf

    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    if count := heads.get(name.split(".")[-2]):
        weight = weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    return names.get_name(name, try_suffixes=[".weight"]), weight


def write_gguf(path, model_dir, kind="F16", pre_tokenizer="default"):
    """Write a model with a byte-level BPE tokenizer. `kind` is the type of its matrices."""
    import gguf

    from enginesmith.model.tokens import load_tokens

    config = json.loads((model_dir / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokens = load_tokens(model_dir)
    tokenizer = tokens.tokenizer
    merges = json.loads((model_dir / "tokenizer.json").read_text())["model"]["merges"]
    ids = range(config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(ids))
    writer.add_token_types([3 if id_ in tokenizer.added_tokens_decoder else 1 for id_ in ids])
    # llama.cpp wants at least one merge. No text in the tests holds this pair of bytes.
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges] or ["Ā Ā"])
    writer.add_bos_token_id(tokens.bos_id)
    writer.add_eos_token_id(tokens.end_ids[0])
    writer.add_add_bos_token(tokens.adds_bos)
    writer.add_chat_template(tokenizer.chat_template)

    for name, weight in read_weights(model_dir / "model.safetensors").items():
        name, weight = stored_form(name, weight, config)
        own = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(weight, own), raw_dtype=own)
    return _finish(writer, path)


def write_adapter_gguf(path, adapter_dir, model_dir):
    import gguf

    config = json.loads((model_dir / "config.json").read_text())
    alpha = json.loads((adapter_dir / "adapter_config.json").read_text())["lora_alpha"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", alpha)
    halves = read_weights(adapter_dir / "adapter_model.safetensors")
    for key in (key for key in halves if ".lora_B" in key):
        module = key.removeprefix("base_model.model.").replace(".lora_B", "")
        name, b = stored_form(module, halves[key], config)
        writer.add_tensor(f"{name}.lora_a", halves[key.replace("lora_B", "lora_A")])
        writer.add_tensor(f"{name}.lora_b", b)
    return _finish(writer, path)


def changed_copy(source, path, weights, config):
    """Copy a GGUF file with other values for some matrices, named as in transformers."""
    import gguf

    with shutil.copyfile(source, path).open("r+b") as file:
        for name, weight in (stored_form(*each, config) for each in weights.items()):
            tensor = _tensors(source)[name]
            file.seek(tensor.data_offset)
            file.write(gguf.quantize(weight, tensor.tensor_type).tobytes())
    return path


@cache
def _tensors(path):
    import gguf

    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def _finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@contextmanager
def llama_server(model, *flags, context=2048):
    """Yield the URL of llama-server on a GGUF file."""
    program = shutil.which("llama-server")
    assert program, "llama-server is not on PATH. Run `make tools`."
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program, "-m", model, "--host", "127.0.0.1", "--port", port, "-c", context]
    command += ["-t", 1, "-tb", 1, "-np", 8, "-kvu", "--cache-ram", 0, "-fit", "off"]
    command += ["--offline", "--no-ui", "--no-warmup"]
    log = model.with_suffix(f".{port}.log")
    with log.open("w") as output:
        server = subprocess.Popen(list(map(str, [*command, *flags])), stdout=output, stderr=output)
    try:
        while not _is_ready(port):
            assert server.poll() is None, log.read_text(errors="replace")[-2000:]
            time.sleep(0.05)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.kill()
        server.wait()


def _is_ready(port):
    try:
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False
