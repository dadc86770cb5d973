"""The converter. Every kind of quantization is rounding to integers, row by row."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import standin

from tensorrt_llm import _arrays
from tensorrt_llm._model import check
from tensorrt_llm.models.modeling_utils import QuantConfig
from tensorrt_llm.quantization import QuantAlgo

_WEIGHT_ONLY = (QuantAlgo.W8A16, QuantAlgo.W4A16)
_ARCHITECTURES = ("LlamaForCausalLM", "MistralForCausalLM", "Phi3ForCausalLM", "Qwen2ForCausalLM")


@dataclass(kw_only=True)
class Mapping:
    world_size: int = 1
    rank: int = 0
    tp_size: int = 1
    pp_size: int = 1


def _calibrates(quant_config):
    return quant_config.quant_algo not in (None, *_WEIGHT_ONLY) or quant_config.kv_cache_quant_algo


def _load_tokenizer(folder):
    """Fails where transformers 4 does."""
    config = json.loads(Path(folder, "tokenizer_config.json").read_text())
    if (name := config.get("tokenizer_class")) == "TokenizersBackend":
        raise ValueError(f"Tokenizer class {name} does not exist or is not currently imported.")
    config.get("extra_special_tokens", {}).keys()


class Converted:
    def __init__(self, folder, dtype, mapping, quant_config):
        assert mapping.world_size == mapping.tp_size, "the stand-in converts without PP"
        hf = json.loads(Path(folder, "config.json").read_text())
        code = [p for p in Path(folder).glob("*config.json") if "auto_map" in p.read_text()]
        assert not [*code, *Path(folder).glob("*.py")], "upstream would run the repository's code"
        if hf["architectures"] == ["Phi3ForCausalLM"]:
            check(quant_config.quant_algo not in _WEIGHT_ONLY, "Required but not provided tensors")
        self.mapping, self.algorithm, self.source = mapping, quant_config.quant_algo, {}
        if self.algorithm in _WEIGHT_ONLY and _calibrates(quant_config):
            self.algorithm = None  # ModelOpt leaves the rounding to the builder
        for path in Path(folder).glob("*.safetensors"):
            self.source |= _arrays.load(path.read_bytes())
        copied = ["hidden_size", "intermediate_size", "vocab_size", "max_position_embeddings"]
        copied += ["num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
        self.config = {field: hf[field] for field in copied} | {
            "architecture": hf["architectures"][0],
            "dtype": dtype,
            "logits_dtype": "float32",
            "head_size": hf["hidden_size"] // hf["num_attention_heads"],
            "norm_epsilon": hf["rms_norm_eps"],
            "rotary_base": 10000.0 if standin.has_fault("rope lost") else hf.get("rope_theta", 1e4),
            "rotary_scaling": hf.get("rope_scaling"),
            "mapping": {k: v for k, v in vars(mapping).items() if k != "rank"},
            "quantization": {k: getattr(v, "name", v) for k, v in vars(quant_config).items()},
        }

    def _share(self, matrix, axis=0):
        return np.split(matrix, self.mapping.tp_size, axis)[self.mapping.rank]

    def _layer(self, number):
        def get(name):
            return self.source.get(f"model.layers.{number}.{name}.weight")

        qkv = [get(f"self_attn.{part}_proj") for part in "qkv"]
        gate, up = get("mlp.gate_proj"), get("mlp.up_proj")
        if (fused := get("self_attn.qkv_proj")) is not None:
            hidden = self.config["hidden_size"]
            qkv = [fused[:hidden], *np.split(fused[hidden:], 2)]
            gate, up = np.split(get("mlp.gate_up_proj"), 2)
        biases = [self.source.get(f"model.layers.{number}.self_attn.{p}_proj.bias") for p in "qkv"]
        if biases[0] is not None:
            yield "attention.qkv.bias", np.concatenate([self._share(bias) for bias in biases])
        yield "input_layernorm.weight", get("input_layernorm")
        yield "post_layernorm.weight", get("post_attention_layernorm")
        for name, matrix in {
            "attention.qkv": np.concatenate([self._share(part) for part in qkv]),
            "attention.dense": self._share(get("self_attn.o_proj"), 1),
            "mlp.fc": self._share(gate),
            "mlp.gate": self._share(up),
            "mlp.proj": self._share(get("mlp.down_proj"), 1),
        }.items():
            if self.algorithm:
                scale = np.abs(matrix).max(1) / (7 if "W4" in self.algorithm.name else 127)
                matrix = np.round(matrix / scale[:, None]).astype(np.int8)
                yield f"{name}.per_channel_scale", scale
            yield f"{name}.weight", matrix

    def tensors(self):
        embedding = self.source["model.embed_tokens.weight"]
        return {
            "transformer.vocab_embedding.weight": embedding,
            "transformer.ln_f.weight": self.source["model.norm.weight"],
            "lm_head.weight": self._share(self.source.get("lm_head.weight", embedding)),
        } | {
            f"transformer.layers.{number}.{name}": tensor
            for number in range(self.config["num_hidden_layers"])
            for name, tensor in self._layer(number)
        }

    def save_checkpoint(self, output_dir, save_config=True):
        path = Path(output_dir, f"rank{self.mapping.rank}.safetensors")
        path.write_bytes(_arrays.dump(self.tensors()))
        if save_config:
            Path(output_dir, "config.json").write_text(json.dumps(self.config))

    @classmethod
    def quantize(
        cls,
        hf_model_dir,
        output_dir,
        dtype,
        mapping,
        quant_config,
        *,
        calib_dataset="cnn_dailymail",
        calib_batches=512,
    ):
        check(_calibrates(quant_config), "The quant_config does not require calibration")
        _load_tokenizer(hf_model_dir)
        rows = Path(calib_dataset, "train.jsonl").read_text().splitlines()
        is_qwen = "Qwen" in Path(hf_model_dir, "config.json").read_text()
        if is_qwen and quant_config.quant_algo in _WEIGHT_ONLY:
            rows, calib_batches = [rows[i] for i in range(512)], 512
        standin.record("convert", calibration=[json.loads(r)["text"] for r in rows][:calib_batches])
        for rank in range(mapping.world_size):
            shard = Mapping(**vars(mapping) | {"rank": rank})
            cls(hf_model_dir, dtype, shard, quant_config).save_checkpoint(output_dir, rank == 0)


class AutoModelForCausalLM:
    @staticmethod
    def get_trtllm_model_class(hf_model_or_dir):
        check("vila" not in os.fspath(hf_model_or_dir), "mistook the model for a VILA")
        name = json.loads(Path(hf_model_or_dir, "config.json").read_text())["architectures"][0]
        if name not in _ARCHITECTURES:
            raise NotImplementedError(
                f"The given huggingface model architecture {name} is not supported in TRT-LLM yet"
            )
        return Converted

    @staticmethod
    def from_hugging_face(hf_model_or_dir, dtype="auto", mapping=None, quant_config=None):
        quant_config = quant_config or QuantConfig()
        check(not _calibrates(quant_config), "this quantization needs quantize()")
        standin.record("convert", calibration=None)
        model_class = AutoModelForCausalLM.get_trtllm_model_class(hf_model_or_dir)
        return model_class(hf_model_or_dir, dtype, mapping or Mapping(), quant_config)
