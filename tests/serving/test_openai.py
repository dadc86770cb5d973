"""OpenAI's own client against the front, on one real Triton."""

import json
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

import enginesmith
from enginesmith.engine.runtime import Request
from enginesmith.model.tokens import load_tokens
from enginesmith.serving.front.app import MAX_REQUEST_BYTES
from enginesmith.serving.front.server import serve_front
from enginesmith.serving.front.triton import TritonBackend
from enginesmith.serving.repository import write_template
from enginesmith.serving.server import serve
from enginesmith.serving.settings import ServingSettings
from enginesmith.store import open_store
from enginesmith.toolchains import load_toolchain
from enginesmith.toolchains.embedded.runtime import EmbeddedRuntime
from enginesmith.toolchains.settings import ToolchainSettings
from tests.support.releases import publish, read_files
from tests.support.serving import open_url

pytestmark = pytest.mark.integration

MODELS, KEY, LENGTH = ("tiny", "support", "tone"), "a-key-for-tests", 12
CASES = [(MODELS[number % 3], f"Question {number}") for number in range(64)]
GREEDY = {"temperature": 0, "max_tokens": LENGTH}
WITH_IDS = {"return_token_ids": True}


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def tokenizer(tiny_bundle):
    return load_tokens(tiny_bundle.tokenizer_dir).tokenizer


@pytest.fixture(scope="module")
def expected(tiny_bundle, tokenizer, tmp_path_factory):
    """What the engine answers to each case without any server."""
    requests = [
        Request(
            id=text,
            prompt_ids=tokenizer.encode(f"user: {text}<|end|>assistant:"),
            max_new_tokens=LENGTH,
            end_ids=(2, 3),
            adapter=None if model == "tiny" else model,
        )
        for model, text in CASES
    ]
    runtime = EmbeddedRuntime("cpp", True)
    answers = runtime.run(tiny_bundle, [requests], tmp_path_factory.mktemp("direct"), 600).answers
    texts = tokenizer.batch_decode([a.output_ids for a in answers], skip_special_tokens=True)
    assert len(set(texts)) > 32
    return [a.model_copy(update={"text": text}) for a, text in zip(answers, texts, strict=True)]


@pytest.fixture(scope="module")
def running(tiny_bundle, triton_wheel, tmp_path_factory):
    """A fetched release, served while another with its adapters swapped is fetched over it."""
    work = tmp_path_factory.mktemp("openai")
    write_template(tiny_bundle, ServingSettings(), work / "template")
    parts = {name: read_files(tiny_bundle.root / name) for name in ("engine", "tokenizer")}
    parts["triton-template"] = read_files(work / "template")
    store, target = open_store(str(work / "store")), load_toolchain(ToolchainSettings()).target

    def release(*adapters):
        files = [read_files(tiny_bundle.adapters[name]) for name in adapters]
        folders = parts | dict(zip(("adapters/support", "adapters/tone"), files, strict=True))
        publish(store, adapters[0], name="tiny", target=target, parts=folders)
        return enginesmith.fetch("tiny", work / "dest", store=work / "store").manifest.id

    first = release("support", "tone")
    with serve(work / "dest") as server:
        assert release("tone", "support") != first
        with serve_front(server.release, TritonBackend(server), api_key=KEY) as endpoint:
            yield server, endpoint.url, f"tiny@{first}"


@pytest.fixture(scope="module")
def client(running):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=running[1], api_key=KEY, max_retries=0, http_client=direct) as made:
        yield made


def chat(client, model="tiny", text="Question 0", **fields):
    return client.chat.completions.create(model=model, messages=user(text), **GREEDY | fields)


def metric(running, name, **labels):
    with open_url(running[1].replace("/v1", "/metrics")) as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def test_models_are_the_release_and_its_adapters(client, running):
    assert tuple(model.id for model in client.models.list()) == MODELS
    assert client.models.retrieve("tone").release == running[2]
    with pytest.raises(openai.NotFoundError, match="Did you mean 'support'") as refusal:
        chat(client, "suport")
    assert refusal.value.code == "model_not_found"


def test_chat_applies_the_template_and_names_the_release(client, running, expected):
    for (model, text), answer in zip(CASES[:3], expected, strict=False):
        raw = client.chat.completions.with_raw_response.create(
            model=model, messages=user(text), **GREEDY
        )
        reply = openai.types.chat.ChatCompletion.model_validate_json(raw.text)
        assert (reply.model, reply.choices[0].message.content) == (model, answer.text)
        assert reply.usage.prompt_tokens == len(answer.prompt_ids)
        assert reply.usage.completion_tokens == len(answer.output_ids)
        assert reply.system_fingerprint == raw.headers["X-Enginesmith-Release"] == running[2]


def test_64_streams_with_mixed_adapters_each_get_their_own_answer(client, expected):
    def is_identical(case, answer):
        options = {"stream_options": {"include_usage": True}, "logprobs": True}
        *chunks, last = chat(client, *case, stream=True, extra_body=WITH_IDS, **options)
        choices = [chunk.choices[0] for chunk in chunks]
        ids = [id_ for choice in choices for id_ in choice.token_ids]
        log_probs = [token.logprob for choice in choices for token in choice.logprobs.content]
        for at, wanted in enumerate(answer.log_probs[: len(ids)]):
            assert log_probs[at] == pytest.approx(wanted, abs=0.03)
            if ids[at] != answer.output_ids[at]:
                return False  # two tokens tie, and another batch rounds them the other way
        assert (choices[0].delta.role, last.usage.completion_tokens) == ("assistant", len(ids))
        *unfinished, reason = (choice.finish_reason for choice in choices)
        assert (any(unfinished), reason) == (False, "length" if len(ids) == LENGTH else "stop")
        return "".join(choice.delta.content for choice in choices) == answer.text

    with ThreadPoolExecutor(len(CASES)) as threads:
        assert sum(threads.map(is_identical, CASES, expected)) >= 60


def test_completions_take_text_ids_and_several_prompts(client, expected):
    prompts = ["user: Question 0<|end|>assistant:", list(expected[3].prompt_ids)]
    reply = client.completions.create(model="tiny", prompt=prompts, n=2, **GREEDY)
    assert [choice.text for choice in reply.choices] == [expected[i].text for i in (0, 0, 3, 3)]
    assert reply.usage.prompt_tokens == 2 * len(expected[0].prompt_ids)
    chunks = client.completions.create(model="tiny", prompt=prompts[0], stream=True, **GREEDY)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected[0].text


def test_a_stop_string_of_several_tokens_is_cut_from_the_text(client, expected):
    case, text, stop = next(
        (case, answer.text, answer.text[at : at + 2])
        for case, answer in zip(CASES, expected, strict=True)
        for at in range(2, len(answer.text) - 2)
        if answer.text[at : at + 2].isalnum()
    )
    (choice,) = chat(client, *case, stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == (text.partition(stop)[0], "stop")
    chunks = chat(client, *case, stop=["never", stop], stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content


def test_an_answer_without_max_tokens_runs_to_an_end_id_or_the_limit(client, expected):
    ids = expected[0].output_ids
    extra = {"stop_token_ids": [ids[4]], **WITH_IDS}
    (choice,) = chat(client, max_tokens=None, extra_body=extra).choices
    assert (tuple(choice.token_ids), choice.finish_reason) == (ids[: ids.index(ids[4])], "stop")
    reply = chat(client, text="a" * 490, max_tokens=None, extra_body={"ignore_eos": True})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (512, "length")


def test_sampling_is_the_default_and_follows_the_seed(client, expected):
    def sampled(**fields):
        reply = chat(client, temperature=openai.omit, **fields)
        return [choice.message.content for choice in reply.choices]

    assert sampled(seed=-1) == sampled(seed=-1) != sampled(seed=2)
    assert sampled() != sampled()
    assert len(set(sampled(seed=1, n=3))) == 3
    assert sampled(top_p=1e-6) == sampled(top_p=0) == [expected[0].text]


def test_log_probabilities_are_the_engines(client, expected):
    wanted = pytest.approx(expected[0].log_probs, abs=0.02)
    chunks = chat(client, logprobs=True, stream=True)
    assert [t.logprob for chunk in chunks for t in chunk.choices[0].logprobs.content] == wanted
    prompt = list(expected[0].prompt_ids)
    reply = client.completions.create(model="tiny", prompt=prompt, logprobs=1, **GREEDY)
    assert reply.choices[0].logprobs.token_logprobs == wanted


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"max_tokens": 500}, "max_tokens", "28 prompt tokens + max_tokens 500 = 528"),
        ({"text": "a" * 600}, "messages", "618 tokens, over this model's limit of 511"),
        ({"text": "a" * 3_000_000}, "messages", "characters, over this model's limit of 511"),
        ({"presence_penalty": 0.5}, "presence_penalty", "does not support"),
        ({"response_format": {"type": "json_object"}}, "response_format", "does not support"),
        ({"extra_body": {"stop_token_ids": [260]}}, "stop_token_ids", "from 0 to 259"),
    ],
)
def test_a_refusal_is_a_400_in_openais_format(client, fields, param, message, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(client, stream=stream, **fields)
    assert (refusal.value.type, refusal.value.param) == ("invalid_request_error", param)
    assert message in refusal.value.body["message"]


def test_a_request_over_the_size_limit_is_refused(client):
    with pytest.raises(openai.APIStatusError, match="limit of 4 MiB") as refusal:
        chat(client, text="a" * MAX_REQUEST_BYTES)
    assert refusal.value.status_code == 413


def test_only_health_and_metrics_need_no_key(client, running):
    with pytest.raises(openai.AuthenticationError):
        chat(client.with_options(api_key="wrong"))
    with pytest.raises(urllib.error.HTTPError, match="401"):
        open_url(f"{running[1]}/models")
    with open_url(running[1].replace("/v1", "/health")) as response:
        assert json.load(response) == {"status": "ok", "release": running[2]}
    before = metric(running, "enginesmith_completion_tokens_total", model="tone")
    tokens = chat(client, "tone").usage.completion_tokens
    assert metric(running, "enginesmith_completion_tokens_total", model="tone") == before + tokens
    assert metric(running, "enginesmith_requests_total", status="401") == 2


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_the_engine(client, running, stream):
    def engine_requests():
        with open_url(f"{running[0].url}/v2/models/tensorrt_llm/stats") as response:
            return json.load(response)["model_stats"][0]["inference_count"]

    before = engine_requests()
    endless = {"max_tokens": 480, "extra_body": {"ignore_eos": True}}
    if stream:
        chat(client, stream=True, **endless).close()
    else:
        with pytest.raises(openai.APITimeoutError):
            chat(client, timeout=openai.Timeout(60, read=0.2), **endless)
    deadline = time.monotonic() + 60
    while engine_requests() < before + 2:  # the generation, and the order to stop it
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert metric(running, "enginesmith_generations_in_flight") == 0
    assert metric(running, "enginesmith_generation_seconds_count", outcome="cancelled") > 0


def test_a_stream_that_outlasts_the_server_ends_with_an_error(client, running, monkeypatch):
    monkeypatch.setattr("enginesmith.serving.front.server.EXIT_SECONDS", 0)
    with serve_front(running[0].release, TritonBackend(running[0])) as other:
        endless = {"max_tokens": 480, "extra_body": {"ignore_eos": True}}
        chunks = chat(client.with_options(base_url=other.url), stream=True, **endless)
    with pytest.raises(openai.APIError, match="server is stopping"):
        list(chunks)


def test_the_gate_passes_it_from_outside(running, tiny_model, tiny_adapters, tmp_path):
    from enginesmith.gate.settings import GateSettings
    from enginesmith.pipeline.standalone import Originals
    from enginesmith.pipeline.standalone_server import Server, validate_server

    originals = Originals(model=str(tiny_model), adapters={"tone": str(tiny_adapters["tone"])})
    settings = GateSettings(max_new_tokens=6, long_generation_tokens=8, long_prompt_tokens=64)
    server = Server(url=running[1], api_key=KEY, dtype="float16")
    report = validate_server(server, originals, settings, tmp_path)
    assert report.passed, report.reason()
    assert report.runtimes["openai"].has_log_probs
