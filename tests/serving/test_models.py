"""The parts of the Python models that need no server."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from enginesmith.serving.models.adapters import Adapters
from enginesmith.serving.models.lora_cache import LoraCache
from enginesmith.serving.models.protocol import (
    NOT_CACHED,
    RequestError,
    int32,
    pack_words,
    scalar,
    unpack_words,
)
from enginesmith.serving.models.speculation import DraftLimits, Speculation
from enginesmith.serving.models.text import TextStream, encode, load_tokenizer
from tests.support.serving import described_bundle


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return described_bundle(tmp_path_factory.mktemp("bundle"))


@pytest.fixture(scope="module")
def byte_level(bundle):
    return load_tokenizer(bundle.tokenizer_dir)


@pytest.fixture(scope="module")
def sentence_piece():
    """Like Llama 2's: it strips the first space of whatever it decodes, and falls back on bytes."""
    words = ["<s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {word: id_ for id_, word in enumerate(words)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


@pytest.mark.parametrize(
    ("text", "ids"),
    [("a", [1, 68]), ("<s>a", [1, 68]), ("<s><s>a", [1, 1, 68]), ("a<s>", [1, 68, 1]), ("", [1])],
)
def test_bos_is_added_unless_the_text_begins_with_it(byte_level, text, ids):
    assert encode(byte_level, text, True) == ids


def test_text_that_is_not_utf8_is_refused(byte_level):
    with pytest.raises(RequestError, match="not UTF-8"):
        encode(byte_level, b"a\xff", True)


@settings(deadline=None)
@given(st.lists(st.sampled_from([" ", "a", "b", "é", "你", "🙂", "<s>", "\n"])), st.integers(1, 3))
def test_streamed_pieces_join_to_the_whole_text(byte_level, sentence_piece, parts, step):
    for tokenizer in (byte_level, sentence_piece):
        ids = encode(tokenizer, "".join(parts), False)
        text = TextStream(tokenizer.decode_batch)
        pieces = [text.add(ids[i : i + step]) for i in range(0, len(ids), step)]
        assert "".join([*pieces, text.add([], last=True)]) == tokenizer.decode(ids)
        assert "\ufffd" not in "".join(pieces)


def test_a_continuation_keeps_its_leading_space(sentence_piece):
    word = encode(sentence_piece, "a", False)
    assert TextStream(sentence_piece.decode_batch).add(word) == "a"
    assert TextStream(sentence_piece.decode_batch, word).add(word) == " a"


def test_word_lists_have_upstreams_layout():
    packed = pack_words([[[5, 6], [7]], [[9]]])
    assert packed.tolist() == [[[5, 6, 7], [2, 3, -1]], [[9, 0, 0], [1, -1, -1]]]
    assert unpack_words({"words": packed}, "words") == [[5, 6], [7]]
    assert pack_words([[]]).shape == (1, 2, 0)


def test_the_cache_evicts_the_least_recently_used_idle_adapter():
    cache = LoraCache(2)
    for task, weights in [(1, "one"), (2, "two"), (1, "other"), (3, "three")]:
        cache.acquire(task, weights)
        cache.release(task)
    assert cache.contents() == {1: "one", 3: "three"}
    with pytest.raises(RequestError, match="LoRA task 2 not found in cache"):
        cache.acquire(2, None)
    cache.acquire(1, None)
    cache.acquire(3, None)
    with pytest.raises(RuntimeError, match="Cache is full"):
        cache.acquire(4, "four")
    cache.release(3)
    cache.acquire(4, "four")
    assert cache.contents() == {1: "one", 4: "four"}


def test_an_adapter_waits_for_room_but_other_errors_are_passed_on(bundle):
    errors = [
        RuntimeError("Cache is full. There are no done tasks to evict"),  # LoraCache
        RuntimeError("PEFT Cache is full. Could not store taskId=5"),  # PeftCacheManager
        RuntimeError("out of memory"),
    ]

    def engine(inputs):
        raise errors.pop(0)
        yield

    adapted = Adapters(bundle.root / "adapters", {"support": 5}).applied("support", engine)
    with pytest.raises(RuntimeError, match="out of memory"):
        next(adapted({}))


def test_an_adapter_keeps_the_weights_that_it_was_loaded_with(bundle, tmp_path):
    def engine(inputs):
        if "lora_weights" not in inputs:
            raise RuntimeError(f"LoRA task 5 {NOT_CACHED}")
        yield inputs

    folder = shutil.copytree(bundle.root / "adapters", tmp_path / "adapters")
    adapters = Adapters(folder, {"support": 5})
    np.save(tmp_path / "other.npy", np.zeros((1, 1, 512), np.float16))
    (tmp_path / "other.npy").replace(folder / "support" / "model.lora_weights.npy")
    assert next(adapters.applied("support", engine)({}))["lora_weights"].all()


def toy_engine(next_token, max_input_len, max_seq_len):
    """Follows the backend's rules for end ids, stop words and drafts, and asserts its limits."""

    def engine(inputs):
        prompt, wanted = inputs["input_ids"][0].tolist(), scalar(inputs, "request_output_len")
        draft = inputs.get("draft_input_ids", int32([[]]))[0].tolist()
        assert len(prompt) <= max_input_len
        assert len(prompt) + wanted <= max_seq_len
        ids = []
        while len(ids) < wanted and (token := next_token(prompt + ids)) != scalar(inputs, "end_id"):
            ids.append(token)
            stopped = any(ids[-len(w) :] == w for w in unpack_words(inputs, "stop_words_list"))
            if stopped or (draft and ids != draft[: len(ids)]):
                break
        ids = prompt + ids
        yield {"output_ids": int32([[ids]]), "sequence_length": int32([[len(ids)]])}

    return engine


@settings(deadline=None, max_examples=300)
@given(
    seed=st.integers(0, 999),
    wanted=st.integers(1, 30),
    tokens=st.integers(1, 5),
    max_input_len=st.integers(2, 40),
    draft_len=st.integers(2, 40),
    end_id=st.integers(-1, 12),
    stop_words=st.lists(st.lists(st.integers(0, 5), min_size=2, max_size=3), max_size=2),
)
def test_speculation_answers_as_the_target_alone(
    seed, wanted, tokens, max_input_len, draft_len, end_id, stop_words
):
    truth = np.random.default_rng(seed).integers(0, 6, 64).tolist()
    target = toy_engine(lambda ids: truth[len(ids)], max_input_len, 32)
    draft = toy_engine(lambda ids: truth[len(ids)] + (len(ids) % 4 == 0), max_input_len, draft_len)
    inputs = {
        "input_ids": int32([[1, 2]]),
        "request_output_len": int32([[wanted]]),
        "end_id": int32([[end_id]]),
        "stop_words_list": pack_words([stop_words]),
    }
    speculation = Speculation(target, draft, DraftLimits(5, max_input_len, draft_len), tokens)
    answer = [id_ for ids in speculation.generate(inputs) for id_ in ids]
    assert answer == next(target(inputs))["output_ids"][0, 0, 2:].tolist()
    assert speculation.accepted <= speculation.drafted
