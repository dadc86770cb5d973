import pytest
from pydantic import ValidationError

from enginesmith.engine.info import Limits
from enginesmith.errors import InputError
from enginesmith.gate.settings import GateSettings, check_prompts, identity, read_prompts

LIMITS = Limits(max_batch_size=1, max_input_len=4, max_seq_len=8, max_num_tokens=8)


def test_a_text_file_has_a_prompt_on_each_line(tmp_path):
    path = tmp_path / "my prompts.txt"
    path.write_bytes("\ufeffGrüße\r\n\r\n[1, 2]\r\n".encode())
    assert read_prompts(path) == ("Grüße", "[1, 2]")


def test_json_lines_hold_text_ids_or_objects(tmp_path):
    path = tmp_path / "p.jsonl"
    path.write_text('"a\\nb"\n[1, 2]\n{"prompt": "c"}\n{"id": 7, "input_ids": [3]}\n')
    assert read_prompts(path) == ("a\nb", (1, 2), "c", (3,))


@pytest.mark.parametrize(
    "line", ["{", "7", '""', "[]", "[1.5]", "[-1]", "[true]", '{"q": "a"}', '"\\ud800"', "[" * 9999]
)
def test_a_bad_line_is_named(tmp_path, line):
    path = tmp_path / "p.jsonl"
    path.write_text(f'"fine"\n{line}\n')
    with pytest.raises(InputError, match="line 2"):
        read_prompts(path)


def test_an_empty_file_is_refused(tmp_path):
    (tmp_path / "p.txt").write_text("\n")
    with pytest.raises(InputError, match="no prompts"):
        read_prompts(tmp_path / "p.txt")


@pytest.mark.parametrize("section", [{"prompts": "hi"}, {"prompts": [1, 2]}, {"tolerance": 100}])
def test_a_bad_section_is_refused(section):
    with pytest.raises(ValidationError):
        GateSettings(**section)


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ({"suite": "none"}, "would check nothing"),
        ({"prompts": ["hi"]}, "no tokenizer"),
        ({"prompts": [[1], [1, 128]]}, "prompt 2 holds token id 128"),
        ({"prompts": [[1] * 5]}, "takes at most 4"),
    ],
)
def test_prompts_that_cannot_run_are_refused(section, words):
    with pytest.raises(InputError, match=words):
        check_prompts(GateSettings(**section), 128, LIMITS, has_tokenizer=False)


def test_identity_holds_only_what_can_change_a_verdict():
    same = GateSettings(runtimes=["cpp", "python", "cpp"], timeout_seconds=5)
    assert identity(same) == identity(GateSettings()) != identity(GateSettings(max_new_tokens=8))
