"""trtllm-build commands as they stand in scripts, and the promise that nothing goes unsaid."""

import pytest

from enginesmith.errors import InputError
from enginesmith.toolchains.flags import read_command
from enginesmith.toolchains.flags.table import flags_of
from enginesmith.toolchains.trtllm.versions import series_of
from tests.trtllm.support import NEW, OLD, lora, plan

FLAGS = "--max_batch_size 8 --gemm_plugin auto"


@pytest.mark.parametrize(
    "command",
    [
        f'trtllm-build --checkpoint_dir ${{CKPT}} \\\n  --output_dir "$OUT/my engine" {FLAGS}',
        f"$ CUDA_VISIBLE_DEVICES=0 trtllm-build --output_dir <your engine folder> {FLAGS}",
        f"!trtllm-build --output_dir $(pwd)/out {FLAGS} 2>&1 | tee build.log",
        f"nohup python3 -m tensorrt_llm.commands.build {FLAGS} > log 2>&1 &",
        f"mkdir -p out && docker run --gpus all image /usr/bin/trtllm-build {FLAGS};",
        "export N=8\nEXTRA='--gemm_plugin auto'\ntrtllm-build --max_batch_size ${N} $EXTRA",
        "trtllm-build --max_batch_size ${BATCH:-8} --output_dir {{ out }} --gemm_plugin auto",
        "trtllm-build –max_batch_size\xa08 ^\n --gemm_plugin “auto” `\n --output_dir .\\out",
        f"SCRIPT=a/convert.py\ntrtllm-build {FLAGS}\n\necho 'built'\nif [ -f x ]; then ls; fi",
        f"python build.py --model_dir m --dtype float16 --world_size 1 {FLAGS}",
        f"--tp_size 1 --pp_size 1 --gpus_per_node 8 --output_timing_cache a.cache {FLAGS}",
    ],
)
def test_a_whole_command_gives_the_engine_of_its_flags(command):
    pasted, plain = plan(command), plan(FLAGS)
    assert (pasted.flags, pasted.command) == (plain.flags, plain.command)
    for name in read_command(command)[0].keys() - {"max_batch_size", "gemm_plugin"}:
        assert any(f"{name} is left out" in note for note in pasted.warnings)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"python convert_checkpoint.py --tp_size 2\ntrtllm-build {FLAGS}", "convert_checkpoint"),
        ("trtllm-build --output_dir out\npython3 run.py --max_output_len 50", "another command"),
        ("trtllm-build --output_dir out\n../run.py --max_output_len 50", "another command"),
        ("trtllm-build --output_dir a\ntrtllm-build --output_dir b", "another command"),
        (f"python $CONVERT --tp_size 2\ntrtllm-build {FLAGS}", "at '--tp_size'"),
        ("X=--fast_build\nX+=' --workers 2'\ntrtllm-build --output_dir o $X", "may stand for"),
        ("if true; then N=8; fi\ntrtllm-build --max_batch_size $N", "only its script"),
        ("trtllm-build --output_dir out $MORE", r"'\$MORE' may stand for flags"),
        ("trtllm-build --output_dir out -max_batch_size 8", "may stand for flags"),
        ("trtllm-build --output_dir out max_batch_size 8", "may stand for flags"),
        ("trtllm-build --max_seq_len $((2048 * 4))", "only its script could fill in"),
        ("trtllm-build > log --max_batch_size 8", "another command"),
        ("--workers 1 " * 1001, "over the limit of 2,000"),
    ],
    ids=lambda value: value[-30:],
)
def test_what_would_lose_a_flag_is_refused(command, message):
    with pytest.raises(InputError, match=message):
        plan(command)


def test_the_environment_is_never_read(monkeypatch):
    monkeypatch.setenv("BATCH", "8")
    assert read_command("--max_batch_size $BATCH")[0] == {"max_batch_size": "$BATCH"}


def test_a_note_does_not_repeat_a_scripts_secrets():
    (note,) = plan(f"export API_KEY=swordfish\ntrtllm-build {FLAGS}").warnings
    assert "API_KEY" in note
    assert "swordfish" not in note


def test_lora_dir_is_left_to_the_recipes_adapters():
    notes = plan("--lora_dir a b --lora_plugin auto", lora=lora("attn_dense")).warnings
    assert notes == ("build: lora_dir is left out: `adapters` supplies them.",)


def test_every_wrong_flag_is_reported_at_once():
    with pytest.raises(InputError) as refusal:
        plan(
            "--max_batch_sise 8 --max_seq_len big --tp_size 2 --tokens_per_block 48 --lora_dir a "
            "--gemm_plugin fp8"
        )
    lines = str(refusal.value).splitlines()
    for name in ("max_batch_sise", "max_seq_len", "tp_size 2", "tokens_per", "lora_dir", "fp8"):
        assert any(name in line for line in lines), name
    assert len(lines) == 6


@pytest.mark.parametrize("version", [OLD, NEW])
def test_a_flag_reaches_the_builder_or_has_a_note(version):
    table = flags_of(series_of(version))
    tried = 0
    for name, flag in table.items():
        for value in flag.options or ([True] if flag.kind == "switch" else [2, 4096]):
            try:
                planned = plan({"max_seq_len": 64, "max_batch_size": 2, name: value}, version)
            except InputError:
                continue
            passed = read_command(" ".join(planned.command))[0].get(name, flag.default)
            same = {"auto": "float16"}
            is_passed = same.get(str(passed), passed) == same.get(value, value)
            assert is_passed or any(name in note for note in planned.warnings), (name, value)
            tried += 1
    assert tried > 100


def test_a_commented_flag_has_a_note():
    (note,) = plan(f"{FLAGS}\n# --max_seq_len 128\n").warnings
    assert note == "build: max_seq_len is left out: it is in a comment."


def test_two_spellings_of_one_engine_have_one_key():
    assert plan("--use_fused_mlp disable").flags == plan().flags
    modules = plan("--lora_target_modules cross_attn_q").flags["lora_target_modules"]
    assert modules == ["cross_attn_k", "cross_attn_q", "cross_attn_v"]
