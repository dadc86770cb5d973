"""The four runtimes, under a real mpirun, against transformers and PEFT."""

import ast
import dataclasses
import json
import time
from functools import cache

import psutil
import pytest

from enginesmith.engine.runtime import Bundle, Request
from enginesmith.runtimes import load_runtime, offered_runtimes
from enginesmith.toolchains.trtllm.environment import SCRIPTS
from tests.support.models import write_adapter, write_model
from tests.trtllm.standin import compile_libraries
from tests.trtllm.support import NEW, OLD, build_bundle, toolchain

pytestmark = pytest.mark.integration

PROMPT = (1, 40, 77, 120, 9, 200, 31)
FLAGS = {"max_batch_size": 4, "max_input_len": 32, "max_seq_len": 96, "max_num_tokens": 64}
ENGINE_RUNTIMES = ["python", "cpp", "executor"]


@cache
def expected(model, adapter=None, prompt=PROMPT, count=12):
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    network = PeftModel.from_pretrained(network, adapter) if adapter else network
    ids = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            ids.append(int(network(torch.tensor([ids])).logits[0, -1].argmax()))
    return tuple(ids[len(prompt) :])


@cache
def expected_log_probs(model):
    import torch
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        logits = network(torch.tensor([PROMPT + expected(model)])).logits[0, len(PROMPT) - 1 : -1]
    return tuple(logits.log_softmax(-1).max(-1).values.tolist())


def ask(name="base", prompt=PROMPT, count=12, **fields):
    return Request(id=name, prompt_ids=prompt, max_new_tokens=count, **fields)


def run(name, bundle, batches, workdir, timeout=300):
    runtime = load_runtime(name, toolchain(bundle.engine.version).target)
    return runtime.run(bundle, batches, workdir / name, timeout)


def outputs(recording):
    assert recording.failure is None, recording.failure + recording.log
    return {answer.id: answer.output_ids for answer in recording.answers}


@pytest.fixture(scope="module")
def bundles():
    return {}


@pytest.fixture
def lora_bundle(bundles, use, native_worker, tmp_path_factory, tiny_model, tiny_adapters):
    def get(version, tp_size=2):
        use(native_worker(version))
        if (version, tp_size) not in bundles:
            root = tmp_path_factory.mktemp("a bundle")
            options = {"tp_size": tp_size, "flags": FLAGS}
            built = build_bundle(root, tiny_model, version, tiny_adapters, **options)
            bundles[version, tp_size] = built
        return bundles[version, tp_size]

    return get


@pytest.mark.parametrize("name", [*ENGINE_RUNTIMES, "pytorch"])
def test_a_mixed_batch_answers_like_the_reference(
    name, lora_bundle, tiny_model, tiny_adapters, tmp_path
):
    base = expected(tiny_model)
    stop = next(i for i in range(3, 12) if base[i] not in base[:i])
    batch = [
        ask("support", adapter="support"),
        ask("base"),
        ask("tone", count=5, adapter="tone"),
        ask("end id", end_ids=(base[stop], 259)),
    ]
    later = [ask("second end id", end_ids=(259, base[stop])), ask("again", adapter="support")]
    recording = run(name, lora_bundle(NEW, 1 if name == "python" else 2), [batch, later], tmp_path)
    assert outputs(recording) == {
        "base": base,
        "support": expected(tiny_model, tiny_adapters["support"]),
        "again": expected(tiny_model, tiny_adapters["support"]),
        "tone": expected(tiny_model, tiny_adapters["tone"])[:5],
        "end id": base[:stop],
        "second end id": base[:stop],
    }
    assert {a.id for a in recording.answers if a.finish_reason == "end"} == {
        "end id",
        "second end id",
    }
    assert {answer.prompt_ids for answer in recording.answers} == {PROMPT}
    assert 0 < recording.answers[0].seconds < recording.seconds
    answers = {answer.id: answer for answer in recording.answers}
    wanted = () if name == "cpp" else expected_log_probs(tiny_model)
    assert answers["base"].log_probs == pytest.approx(wanted, abs=0.02)
    for ended in ("end id", "second end id"):
        assert answers[ended].log_probs == pytest.approx(wanted[:stop], abs=0.02)


@pytest.mark.parametrize("name", ENGINE_RUNTIMES)
def test_only_the_cpp_runtimes_of_0_16_split_an_adapter_wrongly(
    name, lora_bundle, tiny_model, tiny_adapters, tmp_path
):
    found = outputs(run(name, lora_bundle(OLD), [[ask(), ask("lora", adapter="tone")]], tmp_path))
    assert found["base"] == expected(tiny_model)
    assert (found["lora"] == expected(tiny_model, tiny_adapters["tone"])) == (name == "python")


@pytest.mark.parametrize("name", [*ENGINE_RUNTIMES, "pytorch"])
def test_a_request_past_the_limits_is_an_error_and_never_a_shorter_answer(
    name, lora_bundle, tmp_path
):
    bundle = lora_bundle(NEW)
    longest = load_runtime(name, toolchain().target).limits(bundle.engine).max_input_len
    assert longest == (32 if name == "python" else 64)
    batches = [[ask("too many", count=90)], [ask("longest", prompt=(5,) * longest, count=2)]]
    too_many, fits = run(name, bundle, batches, tmp_path).answers
    assert too_many.finish_reason == "error"
    assert "exceeds the engine" in too_many.error
    assert (fits.finish_reason, len(fits.output_ids)) == ("length", 2)


@pytest.mark.parametrize("version", [OLD, NEW])
def test_the_python_runner_is_doubted_where_it_splits_no_adapter(
    version, lora_bundle, tiny_model, tiny_adapters, tmp_path
):
    bundle = lora_bundle(version)
    engine = bundle.engine
    doubts = load_runtime("python", toolchain(version).target).doubts(engine)
    found = outputs(run("python", bundle, [[ask(adapter="tone")]], tmp_path))["base"]
    is_wrong = found != expected(tiny_model, tiny_adapters["tone"])
    assert any("does not split an adapter" in d for d in doubts) == is_wrong == (version == NEW)
    assert not load_runtime("cpp", toolchain(version).target).doubts(engine)


def test_a_batch_too_big_for_one_call_is_split(lora_bundle, tmp_path):
    batch = [ask(str(i), prompt=(i + 4,) * 30, count=2) for i in range(5)]
    assert len(outputs(run("python", lora_bundle(NEW), [batch], tmp_path))) == 5


def test_the_executor_sends_weights_once_and_reports_its_libraries(
    lora_bundle, native_worker, tmp_path
):
    bundle, worker = lora_bundle(NEW), native_worker(NEW)
    before = len(worker.calls("enqueue"))
    too_long = ask("refused", prompt=(5,) * 65, adapter="support")
    batches = [[too_long], *([ask(n, count=1, adapter=n)] for n in ["support", "tone"] * 2)]
    recording = run("executor", bundle, batches, tmp_path)
    assert [answer.finish_reason for answer in recording.answers] == ["error"] + ["length"] * 4
    sent = [(call["task"], call["has_weights"]) for call in worker.calls("enqueue")[before:]]
    assert sent == [(0, True), (0, True), (1, True), (0, False), (1, False)]
    digests = {name: found["sha256"] for name, found in recording.details["libraries"].items()}
    assert digests == toolchain().measure()["libraries"]


def test_another_build_of_the_library_is_named(lora_bundle, native_worker, tmp_path, monkeypatch):
    bundle = lora_bundle(NEW)
    compile_libraries(tmp_path, native_worker(NEW), build="from source")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    failure = run("executor", bundle, [[ask()]], tmp_path).failure
    assert "different builds" in failure
    assert str(tmp_path / "libtensorrt_llm.so") in failure


@pytest.mark.parametrize("name", ENGINE_RUNTIMES)
def test_a_windowed_speculative_engine_with_only_reserved_lora_room_runs(
    name, use, native_worker, tmp_path
):
    use(native_worker(NEW))
    changes = {
        "model_type": "mistral",
        "architectures": ["MistralForCausalLM"],
        "sliding_window": 4,
    }
    model = write_model(tmp_path / "model", **changes)
    flags = FLAGS | {"lora_target_modules": ["mlp_gate"]}
    bundle = build_bundle(tmp_path / "bundle", model, flags=flags, pp_size=2, draft_tokens=3)
    assert outputs(run(name, bundle, [[ask()]], tmp_path)) == {"base": expected(model)}
    assert load_runtime(name, toolchain().target).limits(bundle.engine).max_seq_len == 96


@pytest.mark.parametrize("name", ENGINE_RUNTIMES)
def test_each_layer_gets_its_own_window(name, use, native_worker, tmp_path):
    """The engine is a Mistral's, and the reference a Ministral, which has layer_types."""
    use(native_worker(NEW))
    mistral = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    model = write_model(tmp_path / "model", **mistral, sliding_window=4)
    bundle = build_bundle(tmp_path / "bundle", model, flags=FLAGS)
    everywhere = expected(model)
    config = bundle.engine.config
    config["pretrained_config"]["layer_windows"] = [4, None]
    (bundle.engine_dir / "config.json").write_text(json.dumps(config))
    reference = write_model(
        tmp_path / "reference",
        model_type="ministral",
        architectures=["MinistralForCausalLM"],
        head_dim=config["pretrained_config"]["head_size"],
        sliding_window=4,
        layer_types=["sliding_attention", "full_attention"],
    )
    found = outputs(run(name, Bundle(bundle.root), [[ask()]], tmp_path))["base"]
    assert found == expected(reference) != everywhere


@pytest.mark.parametrize("flag", ["context_fmha", "remove_input_padding"])
def test_max_input_len_binds_the_cpp_runtime_without(flag, new_worker, tiny_model, tmp_path):
    new_worker()
    bundle = build_bundle(tmp_path / "bundle", tiny_model, flags=FLAGS | {flag: "disable"})
    for name in ("cpp", "executor", "triton"):
        assert load_runtime(name, toolchain().target).limits(bundle.engine).max_input_len == 32
    batches = [[ask(str(n), prompt=(5,) * n, count=1)] for n in (32, 33)]
    answers = run("cpp", bundle, batches, tmp_path).answers
    assert [answer.finish_reason for answer in answers] == ["length", "error"]


def test_the_pytorch_backend_reads_rope_that_transformers_5_wrote(new_worker, tmp_path):
    new_worker()
    rope = {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
    model = write_model(tmp_path / "model", **rope)
    bundle = build_bundle(tmp_path / "bundle", model, flags=FLAGS)
    assert outputs(run("pytorch", bundle, [[ask()]], tmp_path)) == {"base": expected(model)}


def test_a_worker_that_cannot_compile_the_executor_says_so_beforehand(
    new_worker, native_worker, use
):
    executor = load_runtime("executor", toolchain().target)
    new_worker()
    assert "CPLUS_INCLUDE_PATH" in executor.why_unavailable()
    use(native_worker(NEW))
    assert executor.why_unavailable() is None


def test_more_adapters_than_the_cpp_runner_caches(new_worker, tiny_model, tmp_path):
    new_worker()
    adapters = {
        f"a{n}": write_adapter(tmp_path / f"a{n}", tiny_model, n, modules=["q_proj"])
        for n in range(9)
    }
    bundle = build_bundle(tmp_path / "bundle", tiny_model, adapters=adapters, dtype="bfloat16")
    batch = [ask(name, count=1, adapter=name) for name in adapters]
    assert {a.finish_reason for a in run("cpp", bundle, [batch], tmp_path).answers} == {"length"}


@pytest.mark.parametrize(
    ("fault", "timeout", "answers", "words"),
    [
        ("segfault", 300, 1, "exited with status 139"),
        ("rank 1 raises", 300, 0, "The GPU ran out of memory"),
        ("hang", 3, 0, "timed out after 3 s"),
    ],
)
def test_a_dying_runtime_is_recorded_and_leaves_no_process(
    fault, timeout, answers, words, lora_bundle, new_worker, tmp_path
):
    bundle = lora_bundle(NEW)
    worker = new_worker(fault=fault)
    started = time.monotonic()
    name = "cpp" if fault == "segfault" else "python"
    recording = run(name, bundle, [[ask("first")], [ask("second")]], tmp_path, timeout)
    assert words in recording.failure
    assert len(recording.answers) == answers
    assert time.monotonic() - started < 120
    assert (tmp_path / name / f"{name}.log").exists()
    commands = [process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"])]
    assert not [command for command in commands if str(worker.python) in command]


@pytest.mark.parametrize(
    ("name", "variables", "words"),
    [
        ("python", {"ENGINESMITH_TRTLLM_PYTHONS": "{}"}, "has no TensorRT-LLM 1.2.1"),
        ("cpp", {"PATH": "/nowhere"}, "Install Open MPI"),
        ("executor", {"CXX": "no-such-compiler"}, "Install g++"),
        ("executor", {}, "CPLUS_INCLUDE_PATH"),
        ("pytorch", {}, "original Hugging Face weights"),
    ],
)
def test_what_a_runtime_lacks_is_recorded(
    name, variables, words, lora_bundle, new_worker, tmp_path, monkeypatch
):
    bundle = dataclasses.replace(lora_bundle(NEW), model_dir=None)
    new_worker()
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    assert words in run(name, bundle, [[ask()]], tmp_path).failure


def test_the_pytorch_backend_is_advisory_and_only_in_1_x():
    assert list(offered_runtimes(toolchain(OLD).target)) == [*ENGINE_RUNTIMES, "triton", "openai"]
    backend = load_runtime("pytorch", toolchain(NEW).target)
    assert (backend.advisory, backend.executes_engine) == (True, False)


@pytest.mark.parametrize("script", sorted(SCRIPTS.glob("*.py")), ids=lambda path: path.name)
def test_scripts_are_standalone_python_3_10(script):
    tree = ast.parse(script.read_text(), feature_version=(3, 10))
    imports = [ast.unparse(n) for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom)]
    assert not [line for line in imports if "enginesmith" in line or line.startswith("from .")]
