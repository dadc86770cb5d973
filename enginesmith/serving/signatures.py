"""The tensors of every model, under upstream's names. Dims leave out the batch dimension."""

from dataclasses import dataclass, replace

from packaging.version import Version

EMBEDDED_VERSION = Version("1.2")
"""The embedded engine model has this version's tensors."""


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    """Triton's, or ENGINE or LOGITS for the type that the engine was built with."""
    dims: tuple[int, ...] = (1,)
    required: bool = False
    since: str = "0"
    before: str = "999"

    def exists_in(self, version: Version) -> bool:
        return Version(self.since) <= Version(version.base_version) < Version(self.before)


def _each(dtype: str, names: str, dims: tuple[int, ...] = (1,), **more: str) -> list[Tensor]:
    return [Tensor(name, dtype, dims, False, **more) for name in names.split()]


_LIST, _MATRIX, _WORDS = (-1,), (-1, -1), (2, -1)

# Options that a client gives and the engine takes.
_OPTIONS = [
    *_each("INT32", "beam_width num_return_sequences runtime_top_k prompt_vocab_size"),
    *_each("FP32", "temperature runtime_top_p len_penalty"),
    *_each("FP32", "repetition_penalty presence_penalty frequency_penalty"),
    *_each("BOOL", "streaming return_log_probs return_context_logits return_generation_logits"),
    # Renamed at some point between 0.19 and 1.2. Versions in between are sent both names.
    Tensor("min_length", "INT32", before="1.2"),
    Tensor("min_tokens", "INT32", since="0.20"),
    Tensor("random_seed", "UINT64", before="1.2"),
    Tensor("seed", "UINT64", since="0.20"),
    Tensor("return_kv_cache_reuse_stats", "BOOL", before="0.19"),
    Tensor("return_perf_metrics", "BOOL", since="0.19"),
    *_each("BOOL", "return_num_input_tokens return_num_output_tokens", since="1.2"),
    *_each("STRING", "guided_decoding_guide_type guided_decoding_guide", since="0.19"),
    Tensor("prompt_embedding_table", "FP16", _MATRIX),
    Tensor("lora_task_id", "UINT64"),
    Tensor("lora_weights", "ENGINE", _MATRIX),
    Tensor("lora_config", "INT32", (-1, 3)),
]
# The client's names for an option, where they differ. Triton ignores a field that it does not
# know, so options that upstream renamed answer to both names in every version.
_CLIENT_NAMES = {
    "runtime_top_k": ["top_k"],
    "runtime_top_p": ["top_p"],
    "len_penalty": ["length_penalty"],
    "streaming": ["stream"],
    **{name: ["min_length", "min_tokens"] for name in ("min_length", "min_tokens")},
    **{name: ["random_seed", "seed"] for name in ("random_seed", "seed")},
}

ENGINE_INPUTS = [
    Tensor("input_ids", "INT32", _LIST),
    Tensor("input_lengths", "INT32", required=True),
    Tensor("request_output_len", "INT32", required=True),
    *_each("INT32", "end_id pad_id runtime_top_p_reset_ids"),
    *_each("INT32", "stop_words_list bad_words_list", _WORDS),
    *_each("BOOL", "stop exclude_input_in_output early_stopping"),
    *_each("FP32", "runtime_top_p_min runtime_top_p_decay beam_search_diversity_rate"),
    Tensor("embedding_bias", "FP32", _LIST),
    Tensor("draft_input_ids", "INT32", _LIST),
    Tensor("draft_logits", "LOGITS", _MATRIX),
    Tensor("draft_acceptance_threshold", "FP32"),
    *_OPTIONS,
]
_IDS = [Tensor("output_ids", "INT32", _MATRIX), Tensor("sequence_length", "INT32", _LIST)]
_BATCH_INDEX = Tensor("batch_index", "INT32")
_ACCEPTANCE = [
    Tensor("acceptance_rate", "FP32"),
    *_each("INT32", "total_accepted_draft_tokens total_draft_tokens"),
]
# What only TensorRT-LLM's backend reports. Clients get these as it sends them.
_REPORTS = [
    Tensor("cum_log_probs", "FP32", _LIST),
    Tensor("output_log_probs", "FP32", _MATRIX),
    Tensor("context_logits", "LOGITS", _MATRIX),
    Tensor("generation_logits", "LOGITS", (-1, -1, -1)),
    Tensor("sequence_index", "INT32"),
    *_each("INT32", "kv_cache_alloc_new_blocks kv_cache_reused_blocks kv_cache_alloc_total_blocks"),
    *_each("INT64", "arrival_time_ns first_scheduled_time_ns", since="0.19"),
    *_each("INT64", "first_token_time_ns last_token_time_ns", since="0.19"),
    *(replace(tensor, since="0.19") for tensor in _ACCEPTANCE),
    *_each("INT32", "num_input_tokens num_output_tokens", since="1.2"),
]

PREPROCESSING_INPUTS = [
    Tensor("QUERY", "STRING"),
    Tensor("REQUEST_OUTPUT_LEN", "INT32", required=True),
    *_each("STRING", "STOP_WORDS_DICT BAD_WORDS_DICT EMBEDDING_BIAS_WORDS", _LIST),
    Tensor("EMBEDDING_BIAS_WEIGHTS", "FP32", _LIST),
    *_each("INT32", "END_ID PAD_ID"),
    *_each("INT32", "QUERY_IDS END_IDS", _LIST),
]
PREPROCESSING_OUTPUTS = [
    *_each("INT32", "INPUT_ID REQUEST_OUTPUT_LEN OUT_END_IDS", _LIST),
    *_each("INT32", "REQUEST_INPUT_LEN OUT_END_ID OUT_PAD_ID"),
    *_each("INT32", "STOP_WORDS_IDS BAD_WORDS_IDS", _WORDS),
    Tensor("EMBEDDING_BIAS", "FP32", _LIST),
]
POSTPROCESSING_INPUTS = [
    Tensor("TOKENS_BATCH", "INT32", _MATRIX, required=True),
    Tensor("SEQUENCE_LENGTH", "INT32", _LIST, required=True),
]
POSTPROCESSING_OUTPUTS = [Tensor("OUTPUT", "STRING", _LIST)]

_TEXT_INPUTS = [
    *_each("STRING", "text_input adapter"),
    Tensor("max_tokens", "INT32"),  # BLS checks it: Triton would not say that it is missing
    *_each("STRING", "stop_words bad_words embedding_bias_words", _LIST),
    Tensor("embedding_bias_weights", "FP32", _LIST),
    *_each("INT32", "end_id pad_id"),
    *_each("INT32", "prompt_token_ids end_ids", _LIST),
    *_each("BOOL", "exclude_input_in_output return_token_ids"),
]
_TEXT_OUTPUTS = [
    Tensor("text_output", "STRING", _LIST),
    Tensor("finish_reason", "STRING"),
    *_each("INT32", "input_token_ids output_token_ids", _LIST),
    _BATCH_INDEX,
]
_BLS_INPUTS = [*_each("INT32", "num_draft_tokens via_ensemble"), Tensor("use_draft_logits", "BOOL")]


class Signatures:
    """The tensors that depend on TensorRT-LLM's version."""

    def __init__(self, version: Version) -> None:
        def existing(tensors: list[Tensor]) -> list[Tensor]:
            return [tensor for tensor in tensors if tensor.exists_in(version)]

        pairs = [
            (name, option)
            for option in existing(_OPTIONS)
            for name in _CLIENT_NAMES.get(option.name, [option.name])
        ]
        options = dict(pairs)
        self.option_names = [(name, option.name) for name, option in pairs]
        """Each client's name with the engine's."""
        self.reports = existing(_REPORTS)
        self.engine_inputs = existing(ENGINE_INPUTS)
        self.engine_outputs = [*_IDS, _BATCH_INDEX, *self.reports]
        self.ensemble_inputs = _TEXT_INPUTS + [replace(t, name=n) for n, t in options.items()]
        self.ensemble_outputs = _TEXT_OUTPUTS + self.reports
        self.bls_inputs = self.ensemble_inputs + _BLS_INPUTS
        self.bls_outputs = list({t.name: t for t in self.ensemble_outputs + _ACCEPTANCE}.values())
