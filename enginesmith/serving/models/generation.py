"""One prompt's way through preprocessing, the engine and postprocessing."""

import uuid
from collections import defaultdict
from collections.abc import Generator as Stream
from collections.abc import Iterator
from functools import partial
from itertools import chain

import numpy as np

from .adapters import Adapters, Engine
from .protocol import Arrays, RequestError, int32, padded, scalar, strings, unpack_words
from .speculation import DraftLimits, Speculation
from .tensors import ModelConfig, call
from .text import TextStream

TO_PREPROCESSING = {
    "text_input": "QUERY",
    "prompt_token_ids": "QUERY_IDS",
    "max_tokens": "REQUEST_OUTPUT_LEN",
    "stop_words": "STOP_WORDS_DICT",
    "bad_words": "BAD_WORDS_DICT",
    "embedding_bias_words": "EMBEDDING_BIAS_WORDS",
    "embedding_bias_weights": "EMBEDDING_BIAS_WEIGHTS",
    "end_id": "END_ID",
    "end_ids": "END_IDS",
    "pad_id": "PAD_ID",
}
FROM_PREPROCESSING = {
    "INPUT_ID": "input_ids",
    "REQUEST_INPUT_LEN": "input_lengths",
    "REQUEST_OUTPUT_LEN": "request_output_len",
    "STOP_WORDS_IDS": "stop_words_list",
    "BAD_WORDS_IDS": "bad_words_list",
    "EMBEDDING_BIAS": "embedding_bias",
    "OUT_END_ID": "end_id",
    "OUT_PAD_ID": "pad_id",
}
# A value above these asks for something that rounds of speculation cannot be joined into.
_WITHOUT_SPECULATION = {
    "beam_width": 1,
    "num_return_sequences": 1,
    "return_log_probs": False,
    "return_context_logits": False,
    "return_generation_logits": False,
    "use_draft_logits": False,
}


class Generator:
    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        self._to_engine: list[tuple[str, str]] = config.value("engine_inputs")
        self._relayed: list[str] = config.value("engine_outputs")
        self._exclude_input: bool = config.value("exclude_input_in_output")
        self._adapters = Adapters(config.path("adapters_dir"), config.value("adapter_task_ids"))
        has_draft = "draft_limits" in config
        self._draft_limits = DraftLimits(**config.value("draft_limits")) if has_draft else None

    def answer(self, row: Arrays, with_text: bool) -> Stream[Arrays, None, None]:
        """The outputs of each response. A sequence's last one has a `finish_reason`."""
        stream = scalar(row, "stream", False)
        if stream and scalar(row, "beam_width", 1) > 1:
            raise RequestError("Beams cannot be streamed. Leave out stream or beam_width.")
        (prepared,) = call(
            "preprocessing",
            {to: row[name] for name, to in TO_PREPROCESSING.items() if name in row},
            [*FROM_PREPROCESSING, "OUT_END_IDS"],
        )
        inputs = {to: row[name] for name, to in self._to_engine if name in row}
        inputs |= {to: prepared[name] for name, to in FROM_PREPROCESSING.items()}
        inputs = {name: array for name, array in inputs.items() if array.size}
        inputs["exclude_input_in_output"] = np.array([[True]])

        engine = self._engine(row)
        speculation = self._speculation(row, engine)
        replies = _rounds(speculation, inputs, stream) if speculation else engine(inputs)
        include_input = not scalar(row, "exclude_input_in_output", self._exclude_input)
        end_ids = prepared["OUT_END_IDS"][0].tolist()
        writer = _Writer(row, inputs, end_ids, self._relayed, with_text)
        for outputs in writer.stream(replies) if stream else writer.whole(replies, include_input):
            if speculation:
                drafted, accepted = speculation.drafted, speculation.accepted
                outputs["total_draft_tokens"] = int32([[drafted]])
                outputs["total_accepted_draft_tokens"] = int32([[accepted]])
                outputs["acceptance_rate"] = np.array([[accepted / max(1, drafted)]], np.float32)
            yield outputs

    def _engine(self, row: Arrays) -> Engine:
        engine = partial(_run, self._config.text("tensorrt_llm_model_name"), self._relayed)
        raw = sorted(name for name in row if name.startswith("lora_"))
        if name := scalar(row, "adapter", b"").decode(errors="replace"):
            if raw:
                raise RequestError(f"Send either adapter or {raw[0]}, not both.")
            return self._adapters.applied(name, engine)
        if raw and "lora_task_id" not in raw:
            raise RequestError(f"{raw[0]} needs a lora_task_id; the engine would ignore it.")
        return engine

    def _speculation(self, row: Arrays, target: Engine) -> Speculation | None:
        limits, asked = self._draft_limits, scalar(row, "num_draft_tokens")
        if asked == 0 or "via_ensemble" in row or (asked is None and limits is None):
            return None
        if limits is None:
            raise RequestError("This release has no draft model. Leave out num_draft_tokens.")
        if asked is not None and not 0 < asked <= limits.tokens:
            raise RequestError(f"num_draft_tokens is {asked}; it can be 0 to {limits.tokens}.")
        for name, most in _WITHOUT_SPECULATION.items():
            if scalar(row, name, most) > most:
                if asked is None:
                    return None
                raise RequestError(f"{name} does not work with num_draft_tokens. Leave one out.")
        draft = partial(_run, self._config.text("tensorrt_llm_draft_model_name"), [])
        return Speculation(target, draft, limits, asked or limits.tokens)


def _run(model: str, more_outputs: list[str], inputs: Arrays) -> Iterator[Arrays]:
    request_id, outputs = uuid.uuid4().hex, ["output_ids", "sequence_length", *more_outputs]
    try:
        yield from call(model, inputs, outputs, request_id)
    except GeneratorExit:  # the client has gone, so free its place in the batch
        required = {name: inputs[name] for name in ("input_lengths", "request_output_len")}
        list(call(model, {**required, "stop": np.array([[True]])}, outputs, request_id))
        raise


def _rounds(speculation: Speculation, inputs: Arrays, stream: bool) -> Iterator[Arrays]:
    """Speculation, in the shape of the engine's replies."""
    rounds = speculation.generate(inputs)
    for ids in rounds if stream else [list(chain.from_iterable(rounds))]:
        yield {"output_ids": int32([[ids]]), "sequence_length": int32([[len(ids)]])}


def _decode_each(beams: list[list[int]]) -> list[str]:
    # Triton's tensors need not survive being empty, so the ids always have a column of padding.
    ids, lengths = padded([[*ids, 0] for ids in beams], 0), [len(ids) for ids in beams]
    inputs = {"TOKENS_BATCH": ids[np.newaxis], "SEQUENCE_LENGTH": int32([lengths])}
    (reply,) = call("postprocessing", inputs, ["OUTPUT"])
    return [text.decode() for text in reply["OUTPUT"][0]]


class _Writer:
    """Turns the engine's replies into the client's responses."""

    def __init__(
        self, row: Arrays, inputs: Arrays, end_ids: list[int], relayed: list[str], with_text: bool
    ) -> None:
        self._prompt: list[int] = inputs["input_ids"][0].tolist()
        self._max_tokens: int = scalar(inputs, "request_output_len")
        self._stop_words = unpack_words(inputs, "stop_words_list")
        self._return_ids: bool = scalar(row, "return_token_ids", False)
        self._end_ids, self._relayed = end_ids, relayed
        # Decoding takes a call to another model for each token, which a client of ids is spared.
        self._decode_each = _decode_each if with_text else lambda beams: [""] * len(beams)

    def whole(self, replies: Iterator[Arrays], include_input: bool) -> Iterator[Arrays]:
        for reply in replies:
            beams = _beams(reply)
            answers = [self._without_end(ids) for ids in beams]
            texts = self._decode_each([self._prompt * include_input + ids for ids in answers])
            yield self._outputs(reply, texts, answers[0], self._finish_reason(beams[0]))

    def stream(self, replies: Iterator[Arrays]) -> Iterator[Arrays]:
        sequences: dict[int, list[int]] = defaultdict(list)
        texts: dict[int, TextStream] = defaultdict(lambda: TextStream(self._decode_each))
        for reply in replies:
            index, new = scalar(reply, "sequence_index", 0), _beams(reply)[0]
            sequences[index] += new
            if new := self._without_end(new):
                yield self._outputs(reply, [texts[index].add(new)], new, "")
        for index, ids in sequences.items():
            rest, reason = texts[index].add([], last=True), self._finish_reason(ids)
            which = {"sequence_index": int32([[index]])} if len(sequences) > 1 else {}
            yield self._outputs(which, [rest], [], reason)

    def _without_end(self, ids: list[int]) -> list[int]:
        """The engine drops its one end id, but keeps those that it knows as stop words."""
        return ids[:-1] if ids and ids[-1] in self._end_ids else ids

    def _finish_reason(self, ids: list[int]) -> str:
        if ids != self._without_end(ids):
            return "end"
        if any(ids[-len(word) :] == word for word in self._stop_words):
            return "stop"
        if len(ids) >= self._max_tokens:
            return "length"
        if not self._end_ids:
            raise RuntimeError(
                f"The engine stopped after {len(ids)} of {self._max_tokens} tokens for no reason. "
                "Its KV cache may be too small."
            )
        return "end"

    def _outputs(self, reply: Arrays, texts: list[str], ids: list[int], reason: str) -> Arrays:
        outputs = {name: reply[name] for name in self._relayed if name in reply}
        outputs["text_output"] = strings(texts)
        if reason:
            outputs["finish_reason"] = strings([reason])
        if self._return_ids:
            outputs["output_token_ids"] = int32([ids])
        if self._return_ids and reason:
            outputs["input_token_ids"] = int32([self._prompt])
        return outputs


def _beams(reply: Arrays) -> list[list[int]]:
    pairs = zip(reply["output_ids"][0], reply["sequence_length"][0], strict=True)
    return [ids[:length].tolist() for ids, length in pairs]
