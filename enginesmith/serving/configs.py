"""Each model's config.pbtxt, built through Triton's own schema from what was really built."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from google.protobuf import text_format
from packaging.version import Version
from tritonclient.grpc import model_config_pb2 as schema

from enginesmith.engine.info import EngineInfo
from enginesmith.model.tokens import Tokens
from enginesmith.serving import signatures
from enginesmith.serving.backend import backend_parameters
from enginesmith.serving.paths import path_parameter
from enginesmith.serving.settings import ServingSettings
from enginesmith.serving.signatures import Signatures, Tensor

ENGINE, DRAFT, BLS = "tensorrt_llm", "tensorrt_llm_draft", "tensorrt_llm_bls"

_TRITON_TYPES = {"float16": "FP16", "bfloat16": "BF16", "float32": "FP32"}
# Parameters that name one of the release's folders; fetch makes them absolute.
_FOLDERS = {
    ENGINE: {"gpt_model_path": "engine"},
    DRAFT: {"gpt_model_path": "draft"},
    BLS: {"adapters_dir": "adapters"},
}
_FEWEST_CACHED_ADAPTERS = 8


@dataclass(frozen=True)
class Configs:
    engine: EngineInfo
    draft: EngineInfo | None
    draft_tokens: int
    tokens: Tokens
    task_ids: dict[str, int]
    settings: ServingSettings

    def texts(self) -> dict[str, str]:
        configs = [
            self._preprocessing(),
            self._engine(ENGINE, self.engine),
            *([self._engine(DRAFT, self.draft)] if self.draft else []),
            self._postprocessing(),
            self._bls(),
            self._ensemble(),
        ]
        return {config.name: _text(config) for config in configs}

    @cached_property
    def _signatures(self) -> Signatures:
        embedded = self.engine.toolchain == "torch"
        return Signatures(signatures.EMBEDDED_VERSION if embedded else Version(self.engine.version))

    @property
    def _tokenizer(self) -> dict[str, str]:
        present = self.tokens.tokenizer is not None
        return {"tokenizer_dir": "../preprocessing/1/tokenizer"} if present else {}

    def _preprocessing(self) -> Any:
        limits = self.engine.request_limits(self.settings.chunked_context)
        parameters = {
            **self._tokenizer,
            "add_special_tokens": True,
            "end_ids": self.tokens.end_ids,
            "pad_id": self.tokens.pad_id,
            "vocab_size": self.engine.vocab_size,
            "max_input_len": limits.max_input_len,
            "max_seq_len": limits.max_seq_len,
        }
        inputs, outputs = signatures.PREPROCESSING_INPUTS, signatures.PREPROCESSING_OUTPUTS
        return self._python_model("preprocessing", inputs, outputs, parameters)

    def _postprocessing(self) -> Any:
        parameters = {**self._tokenizer, "skip_special_tokens": True}
        inputs, outputs = signatures.POSTPROCESSING_INPUTS, signatures.POSTPROCESSING_OUTPUTS
        return self._python_model("postprocessing", inputs, outputs, parameters)

    def _engine(self, name: str, engine: EngineInfo) -> Any:
        tensors, settings = self._signatures, self.settings
        cached = settings.cached_adapters or max(len(self.task_ids), _FEWEST_CACHED_ADAPTERS)
        config = _model(name, engine, tensors.engine_inputs, tensors.engine_outputs)
        parameters: dict[str, Any] = {"exclude_input_in_output": settings.exclude_input_in_output}
        if engine.toolchain == "torch":
            config.backend = "python"
            parameters["lora_cache_adapters"] = cached
        else:
            config.backend = "tensorrtllm"
            parameters |= backend_parameters(engine, settings, cached, self.draft is not None)
            batching = config.dynamic_batching
            batching.preferred_batch_size.append(config.max_batch_size)
            batching.max_queue_delay_microseconds = settings.max_queue_delay_microseconds or 0
            if settings.max_queue_size:
                batching.default_queue_policy.max_queue_size = settings.max_queue_size
            for tensor in config.input:
                if list(tensor.dims) == [1] and tensor.data_type != schema.TYPE_STRING:
                    tensor.reshape.SetInParent()
                else:
                    tensor.allow_ragged_batch = True
        config.model_transaction_policy.decoupled = settings.streaming and name == ENGINE
        config.instance_group.add(count=1, kind=schema.ModelInstanceGroup.KIND_CPU)
        return _with_parameters(config, parameters)

    def _bls(self) -> Any:
        tensors = self._signatures
        parameters: dict[str, Any] = {
            "tensorrt_llm_model_name": ENGINE,
            "exclude_input_in_output": self.settings.exclude_input_in_output,
            "adapter_task_ids": self.task_ids,
            "engine_inputs": tensors.option_names,
            "engine_outputs": [tensor.name for tensor in tensors.reports],
            "max_requests_in_flight": 2 * self.engine.limits.max_batch_size,
        }
        if self.draft:
            target, draft = (
                engine.request_limits(self.settings.chunked_context)
                for engine in (self.engine, self.draft)
            )
            parameters["tensorrt_llm_draft_model_name"] = DRAFT
            parameters["draft_limits"] = {
                "tokens": self.draft_tokens,
                "max_input_len": min(target.max_input_len, draft.max_input_len),
                "max_seq_len": draft.max_seq_len,
            }
        config = self._python_model(BLS, tensors.bls_inputs, tensors.bls_outputs, parameters)
        config.model_transaction_policy.decoupled = self.settings.streaming
        return config

    def _ensemble(self) -> Any:
        """One step: a fixed graph could not resend an adapter or hold back half a character."""
        inputs, outputs = self._signatures.ensemble_inputs, self._signatures.ensemble_outputs
        config = _model("ensemble", self.engine, inputs, outputs)
        config.platform = "ensemble"
        config.ensemble_scheduling.step.add(
            model_name=BLS,
            model_version=-1,
            input_map={t.name: t.name for t in inputs} | {"via_ensemble": "max_tokens"},
            output_map={t.name: t.name for t in outputs},
        )
        return config

    def _python_model(
        self,
        name: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        parameters: Mapping[str, Any],
    ) -> Any:
        config = _model(name, self.engine, inputs, outputs)
        config.backend = "python"
        count = self.settings.python_instances
        config.instance_group.add(count=count, kind=schema.ModelInstanceGroup.KIND_CPU)
        return _with_parameters(config, parameters)


def _model(
    name: str, engine: EngineInfo, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Any:
    logits = engine.config["pretrained_config"].get("logits_dtype", "float32")
    if Version(engine.version).release < (0, 17):  # that backend converts logits to FP32
        logits = "float32"
    built = {"ENGINE": _TRITON_TYPES[engine.dtype], "LOGITS": _TRITON_TYPES[logits]}

    def fields(tensor: Tensor) -> dict[str, Any]:
        data_type = f"TYPE_{built.get(tensor.dtype, tensor.dtype)}"
        return {"name": tensor.name, "data_type": data_type, "dims": tensor.dims}

    return schema.ModelConfig(
        name=name,
        max_batch_size=engine.limits.max_batch_size,
        input=[fields(tensor) | {"optional": not tensor.required} for tensor in inputs],
        output=[fields(tensor) for tensor in outputs],
    )


def _with_parameters(config: Any, parameters: Mapping[str, Any]) -> Any:
    for key, value in parameters.items():
        config.parameters[key].string_value = value if isinstance(value, str) else json.dumps(value)
    return config


def _text(config: Any) -> str:
    folders = _FOLDERS.get(config.name, {})
    lines = [f"{path_parameter(key, folder)}\n" for key, folder in folders.items()]
    return text_format.MessageToString(config, use_short_repeated_primitives=True) + "".join(lines)
