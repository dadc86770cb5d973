"""The PyTorch backend: it reads Hugging Face weights and never an engine."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import SimpleNamespace

import standin

import tensorrt_llm
from tensorrt_llm import _lora
from tensorrt_llm._convert import Converted, Mapping
from tensorrt_llm._model import Model
from tensorrt_llm.models.modeling_utils import QuantConfig


@dataclass(kw_only=True)
class SamplingParams:
    max_tokens: int = 32
    top_k: int | None = None
    end_id: int | None = None
    pad_id: int | None = None
    stop_token_ids: list | None = None
    detokenize: bool = True
    logprobs: int | None = None


@dataclass(kw_only=True)
class LLM(AbstractContextManager):
    model: str
    dtype: str = "auto"
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    skip_tokenizer_init: bool = False
    trust_remote_code: bool = False
    max_batch_size: int | None = None
    max_input_len: int | None = None
    max_seq_len: int | None = None
    max_num_tokens: int | None = None
    lora_config: object = None

    def __post_init__(self):
        assert tensorrt_llm.mpi_world_size() == 1, "it starts its own workers"
        assert self.lora_config is None or len(self.lora_config.lora_dir) == 1
        standin.record("load", runner="pytorch", rank=0)
        whole = Converted(self.model, self.dtype, Mapping(), QuantConfig())
        self._model = Model(whole.config, [whole.tensors()])

    def __exit__(self, *_):
        del self._model

    def generate(self, inputs, sampling_params, *, use_tqdm=True, lora_request=None):
        requests = zip(inputs, sampling_params, lora_request or [None] * len(inputs), strict=True)
        return [self._one(prompt["prompt_token_ids"], *rest) for prompt, *rest in requests]

    def _one(self, prompt, sampling, adapter):
        if len(prompt) > self.max_num_tokens:
            raise ValueError(
                f"The sum of prompt length ({len(prompt):.1f}), query length (0) should not exceed "
                f"max_num_tokens ({self.max_num_tokens})"
            )
        rows = adapter and _lora.read_peft(adapter.lora_path, self.lora_config.lora_target_modules)
        ids, reason, log_probs = self._model.generate(
            prompt,
            min(sampling.max_tokens, self.max_seq_len - len(prompt)),
            sampling.end_id,
            [[id_] for id_ in sampling.stop_token_ids or ()],
            _lora.split_by_shapes(rows or [], 1),
        )
        ids += [sampling.end_id] * (reason == "END_ID")
        steps = zip(ids, log_probs, strict=True) if sampling.logprobs else ()
        output = SimpleNamespace(
            token_ids=ids,
            logprobs=[{id_: SimpleNamespace(logprob=value, rank=1)} for id_, value in steps],
            finish_reason="length" if reason == "LENGTH" else "stop",
        )
        return SimpleNamespace(prompt_token_ids=prompt, outputs=[output])
