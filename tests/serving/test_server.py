"""One real Triton on the embedded toolchain, asked as clients ask."""

import json
import shutil
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from tritonclient.utils import InferenceServerException

from enginesmith.engine.runtime import Request
from enginesmith.errors import StageError
from enginesmith.model.tokens import load_tokens
from enginesmith.serving.front.server import serve_front
from enginesmith.serving.front.triton import TritonBackend
from enginesmith.serving.repository import task_id, write_template
from enginesmith.serving.server import RequestRefused, serve
from enginesmith.serving.settings import ServingSettings
from enginesmith.toolchains.embedded.runtime import EmbeddedRuntime
from tests.support.engines import build_bundle
from tests.support.models import write_adapter, write_model
from tests.support.serving import grpc_stream, open_url, stream

pytestmark = pytest.mark.integration

ADAPTERS = [f"task{number}" for number in range(8)]
TEXT, PROMPT, LENGTH = "abc", [1, 68, 69, 70], 24


@pytest.fixture(scope="module")
def bundle(tmp_path_factory, tiny_model):
    """Eight adapters for a cache of two, and a draft that is the model's first layer."""
    work = tmp_path_factory.mktemp("serving")
    adapters = {n: write_adapter(work / n, tiny_model, seed) for seed, n in enumerate(ADAPTERS)}
    draft = write_model(work / "draft", num_hidden_layers=1)
    bundle = build_bundle(work / 'it\'s a "release" é模型', tiny_model, adapters, draft=draft)
    write_template(bundle, ServingSettings(cached_adapters=2), bundle.triton_template_dir)
    return bundle


@pytest.fixture(scope="module")
def expected(bundle, tmp_path_factory):
    """What the engine answers without Triton, by adapter."""
    batches = [
        [Request(id=str(name), prompt_ids=PROMPT, max_new_tokens=LENGTH, adapter=name)]
        for name in [None, *ADAPTERS]
    ]
    recording = EmbeddedRuntime("cpp", True).run(bundle, batches, tmp_path_factory.mktemp("l"), 600)
    answers = {
        b[0].adapter: list(a.output_ids) for b, a in zip(batches, recording.answers, strict=True)
    }
    assert len({tuple(ids[:4]) for ids in answers.values()}) == len(answers)
    return answers


@pytest.fixture(scope="module")
def server(bundle, triton_wheel):
    """Its folder loses its engine and gets other adapters once it runs, which no test may see."""
    served = shutil.copytree(bundle.root, bundle.root.with_name(f"{bundle.root.name} served"))
    with serve(served) as server:
        shutil.rmtree(served)
        for name, other in zip(ADAPTERS, reversed(ADAPTERS), strict=True):
            shutil.copytree(bundle.adapters[other], served / "adapters" / name)
        yield server


@pytest.fixture(scope="module")
def tokenizer(bundle):
    return load_tokens(bundle.tokenizer_dir).tokenizer


def ask(server, model="ensemble", **fields):
    defaults = {"text_input": TEXT, "max_tokens": LENGTH, "end_id": -1, "return_token_ids": True}
    fields = {name: value for name, value in (defaults | fields).items() if value is not None}
    reply = server.generate(model, **fields)
    return reply | {"ids": np.atleast_1d(reply["output_token_ids"]).tolist()}


def ask_engine(server, **arrays):
    lengths = {"input_lengths": [len(PROMPT)], "request_output_len": [4], "input_ids": PROMPT}
    arrays |= {name: np.array([value], np.int32) for name, value in lengths.items()}
    (result,) = grpc_stream(server.grpc_address, "tensorrt_llm", **arrays)
    return result.as_numpy("output_ids")[0, 0].tolist()


def raw(folder, task):
    return {
        "lora_task_id": np.array([[task]], np.uint64),
        "lora_weights": np.load(folder / "model.lora_weights.npy"),
        "lora_config": np.load(folder / "model.lora_config.npy"),
    }


@pytest.mark.parametrize("model", ["ensemble", "tensorrt_llm_bls"])
@pytest.mark.parametrize("nothing", ["", []])
def test_an_existing_clients_request_is_answered(server, expected, tokenizer, model, nothing):
    request = {"text_input": TEXT, "max_tokens": 4, "bad_words": nothing, "stop_words": nothing}
    request |= {"pad_id": 2, "end_id": 2, "top_k": 1, "temperature": 1.0, "beam_width": 1}
    request |= {"repetition_penalty": 1.0, "return_log_probs": False, "stream": False}
    text = server.generate(model, **request)["text_output"]
    assert text == tokenizer.decode(expected[None][:4], skip_special_tokens=True)


def test_the_prompt_is_echoed_on_request(server):
    assert ask(server, exclude_input_in_output=False)["text_output"].startswith(TEXT)


def test_every_prompt_gets_exactly_one_bos(server, tokenizer):
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "é🙂"}], tokenize=False)
    assert ask(server, max_tokens=1)["input_token_ids"] == PROMPT
    ids = ask(server, text_input=chat, max_tokens=1)["input_token_ids"]
    assert ids == tokenizer.encode(chat, add_special_tokens=False)
    assert ids.count(1) == 1


@pytest.mark.parametrize("model", ["ensemble", "tensorrt_llm_bls"])
def test_each_end_id_stops_the_answer_and_is_left_out(server, expected, model):
    ids = expected[None]
    unused = next(id_ for id_ in range(4, 260) if id_ not in ids)
    for end_ids in ([ids[5], unused], [unused, ids[5]], [unused, ids[0]]):
        reply = ask(server, model, end_ids=end_ids)
        stop = min(ids.index(id_) for id_ in end_ids if id_ != unused)
        assert (reply["ids"], reply["finish_reason"]) == (ids[:stop], "end")


def test_the_models_own_end_ids_reach_the_engine_whatever_the_client_adds(server):
    query = {"QUERY": np.array([[b"a"]], object), "REQUEST_OUTPUT_LEN": np.array([[1]], np.int32)}
    (result,) = grpc_stream(server.grpc_address, "preprocessing", **query)
    assert result.as_numpy("OUT_END_ID").tolist() == [[2]]
    assert result.as_numpy("STOP_WORDS_IDS").tolist() == [[[3], [1]]]
    query["END_ID"] = np.array([[9]], np.int32)
    (result,) = grpc_stream(server.grpc_address, "preprocessing", **query)
    assert result.as_numpy("STOP_WORDS_IDS").tolist() == [[[2, 3], [1, 2]]]


def test_a_stop_word_ends_the_answer(server, expected, tokenizer):
    ids = expected[None]
    index = next(i for i, id_ in enumerate(ids) if tokenizer.decode([id_]).isalnum())
    reply = ask(server, stop_words=[tokenizer.decode([ids[index]])])
    assert (reply["ids"], reply["finish_reason"]) == (ids[: index + 1], "stop")


def test_sampling_follows_the_seed_under_either_name(server):
    first = ask(server, top_k=50, random_seed=1)["ids"]
    assert first == ask(server, top_k=50, seed=1)["ids"] != ask(server, top_k=50, seed=2)["ids"]


def test_the_last_position_can_be_used(server):
    assert len(ask(server, text_input="a" * 507, max_tokens=4)["ids"]) == 4


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_tokens": 509}, "4 prompt tokens + max_tokens 509 = 513"),
        ({"text_input": "a" * 600}, "601 tokens, over this engine's limit of 511"),
        ({"max_tokens": None}, "Send text_input and max_tokens"),
        ({"text_input": None}, "as text_input"),
        ({"max_tokens": 0}, "at least 1"),
        ({"adapter": "tsak1"}, "no adapter named 'tsak1'. It has: task0, task1"),
        ({"adapter": "../adapters/task1"}, "no adapter named"),
        ({"lora_name": "task1"}, "Name an adapter with 'adapter'"),
        ({"adapter": "task1", "lora_task_id": 1}, "not both"),
        ({"lora_task_id": 1}, "LoRA task 1 not found in cache"),
        ({"prompt_token_ids": [1]}, "either as text_input or as prompt_token_ids"),
        ({"text_input": None, "prompt_token_ids": [260]}, "token id 260"),
        ({"beam_width": 2}, "does not support beam_width"),
        ({"bad_words": ["a"]}, "does not support bad_words"),
        ({"top_p": 7.0}, "top_p is at most 1"),
    ],
)
def test_a_bad_request_gets_status_400_and_its_cause(server, fields, message):
    fields = {"text_input": TEXT, "max_tokens": 4} | fields
    fields = {name: value for name, value in fields.items() if value is not None}
    with pytest.raises(urllib.error.HTTPError) as refusal:
        open_url(f"{server.url}/v2/models/ensemble/generate", fields)
    assert message in json.load(refusal.value)["error"]
    assert refusal.value.code == 400


def test_eight_adapters_by_name_survive_eviction(server, bundle, expected):
    for name in ADAPTERS * 2:
        assert ask(server, adapter=name, max_tokens=4)["ids"] == expected[name][:4]
    first, last = (
        np.array([[task_id(bundle.adapters[name])]], np.uint64) for name in ("task0", "task7")
    )
    assert ask_engine(server, lora_task_id=last) == expected["task7"][:4]
    with pytest.raises(InferenceServerException, match="not found in cache"):
        ask_engine(server, lora_task_id=first)


def test_more_adapters_at_once_than_the_cache_holds(server, expected):
    names = [None, *ADAPTERS] * 2
    with ThreadPoolExecutor(len(names)) as threads:
        replies = threads.map(lambda name: ask(server, adapter=name, max_tokens=4)["ids"], names)
    assert list(replies) == [expected[name][:4] for name in names]


def test_raw_task_ids_keep_their_first_weights(server, bundle, expected):
    first, other = raw(bundle.adapters["task1"], 77), raw(bundle.adapters["task2"], 77)
    assert ask_engine(server, **first) == ask_engine(server, **other) == expected["task1"][:4]
    (result,) = grpc_stream(
        server.grpc_address,
        "ensemble",
        text_input=np.array([[TEXT.encode()]], object),
        max_tokens=np.array([[4]], np.int32),
        return_token_ids=np.array([[True]]),
        **raw(bundle.adapters["task2"], 78),
    )
    assert result.as_numpy("output_token_ids")[0].tolist() == expected["task2"][:4]


@pytest.mark.parametrize("model", ["ensemble", "tensorrt_llm_bls"])
def test_a_stream_joins_to_the_whole_answer(server, model):
    fields = {"text_input": TEXT, "max_tokens": LENGTH, "end_id": -1, "adapter": "task3"}
    events = stream(server, model, **fields)
    assert len(events) > 4
    assert "".join(e["text_output"] for e in events) == ask(server, **fields)["text_output"]
    assert [e.get("finish_reason") for e in events] == [None] * (len(events) - 1) + ["length"]


def test_a_grpc_batch_streams_each_row(server):
    results = grpc_stream(
        server.grpc_address,
        "ensemble",
        text_input=np.array([[b"abc"], [b"de"]], object),
        max_tokens=np.array([[3], [5]], np.int32),
        stream=np.array([[True], [True]]),
    )
    texts = ["", ""]
    for result in results:
        texts[result.as_numpy("batch_index").item()] += (
            result.as_numpy("text_output").item().decode()
        )
    whole = [ask(server, text_input=t, max_tokens=n) for t, n in [("abc", 3), ("de", 5)]]
    assert texts == [reply["text_output"] for reply in whole]


def test_a_client_that_hangs_up_frees_the_engine(server):
    def decoded_pieces():
        with open_url(f"{server.url}/v2/models/postprocessing/stats") as response:
            return json.load(response)["model_stats"][0]["inference_count"]

    before = decoded_pieces()
    inputs = {"text_input": [b"a"], "max_tokens": [500], "end_id": [-1], "stream": [True]}
    types = {"text_input": object, "stream": bool}
    arrays = {name: np.array([row], types.get(name, np.int32)) for name, row in inputs.items()}
    grpc_stream(server.grpc_address, "tensorrt_llm_bls", hang_up=True, **arrays)
    ask(server, max_tokens=1)  # waits for the engine to finish its batch
    assert decoded_pieces() - before < 400


def test_only_bls_speculates_and_the_answer_is_the_targets(server, expected):
    for adapter, tokens in [(None, None), (None, 1), ("task5", None)]:
        reply = ask(server, "tensorrt_llm_bls", adapter=adapter, num_draft_tokens=tokens)
        assert reply["ids"] == expected[adapter]
        assert reply["total_accepted_draft_tokens"] < reply["total_draft_tokens"]
        assert adapter or reply["total_accepted_draft_tokens"] > 0
    assert "total_draft_tokens" not in ask(server, "tensorrt_llm_bls", num_draft_tokens=0)
    with pytest.raises(RequestRefused, match="it can be 0 to 4"):
        ask(server, "tensorrt_llm_bls", num_draft_tokens=5)

    def draft_calls():
        with open_url(f"{server.url}/v2/models/tensorrt_llm_draft/stats") as response:
            return json.load(response)["model_stats"][0]["inference_count"]

    before = draft_calls()
    ask(server)
    assert draft_calls() == before > 0


def test_after_a_rank_dies_the_engine_restarts_with_its_adapters(server, expected):
    ask(server, adapter="task4", max_tokens=1)
    family = psutil.Process(server.child.process.pid).children(recursive=True)
    [*_, rank] = (p for p in family if any(word.endswith("/engine") for word in p.cmdline()))
    rank.kill()
    with pytest.raises(RequestRefused, match=r"(?i)rank"):
        ask(server, max_tokens=1)
    assert ask(server, adapter="task4", max_tokens=4)["ids"] == expected["task4"][:4]


def test_many_short_requests_crash_no_python_model(server):
    def ask(number):
        fields = {"max_tokens": 1 + number % 3, "end_id": -1, "return_token_ids": True}
        return server.generate(text_input=TEXT, **fields)["finish_reason"]

    with ThreadPoolExecutor(16) as clients:
        assert set(clients.map(ask, range(2000))) == {"length"}


def test_a_request_does_not_wait_for_a_python_model_that_died(tiny_bundle, triton_wheel, tmp_path):
    write_template(tiny_bundle, ServingSettings(), tmp_path)
    with serve(tiny_bundle.root, repository=tmp_path) as server, ThreadPoolExecutor() as client:
        stubs = psutil.Process(server.child.process.pid).children()
        (bls,) = [stub for stub in stubs if "tensorrt_llm_bls" in stub.cmdline()[1]]
        bls.suspend()
        answer = client.submit(server.generate, text_input=TEXT, max_tokens=4, timeout_seconds=60)
        bls.kill()
        with pytest.raises(StageError, match=r"Python models was killed|not healthy"):
            answer.result()
        assert "Python models" in server.failure()
        with (
            serve_front(server.release, TritonBackend(server)) as endpoint,
            pytest.raises(urllib.error.HTTPError, match="503"),
        ):
            open_url(endpoint.url.replace("/v1", "/health"))
