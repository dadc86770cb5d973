import json

import pytest

from enginesmith.errors import InputError
from enginesmith.files import read_json
from enginesmith.prompts import MAX_PROMPTS, read_prompts

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]


@pytest.fixture
def read(tmp_path):
    def read(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_prompts(tmp_path / name)

    return read


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_unicode_encoding_reads_alike(read, tmp_path, encoding):
    assert read("my prompts.txt", "Grüße\r\n\r\n[1, 2]\r\n", encoding) == ("Grüße", "[1, 2]")
    (tmp_path / "a.json").write_bytes('{"a":\r\n"天"}'.encode(encoding))
    assert read_json(tmp_path / "a.json") == {"a": "天"}


def test_a_legacy_encoding_is_refused_and_not_guessed(read):
    with pytest.raises(InputError, match="line 2, is not UTF-8"):
        read("p.txt", "fine\nGrüße\n", "cp1252")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.jsonl", '"a,\\nb"\n{"id": 7, "prompt": "😀"}\n'),
        ("p.json", json.dumps(["a,\nb", {"text": "😀"}], indent=2)),
        ("p.json", json.dumps({"prompts": ["a,\nb", "😀"]})),
        ("p.json", '{"text": "a,\\nb"}\n{"text": "😀"}\n'),
        ("p.csv", 'id,Prompt\r\n1,"a,\r\nb"\r\n2,😀\r\n,\r\n'),
        ("p.csv", 'id, prompt\n1, "a,\nb"\n2, 😀\n'),
        ("p.CSV", 'text;id\n"a,\nb";1\n😀;2\n'),
        ("p.tsv", 'id\ttext\n1\t"a,\nb"\n2\t😀\n'),
    ],
)
def test_every_format_gives_the_same_text(read, name, text):
    assert read(name, text) == ("a,\nb", "😀")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.jsonl", '[1, 2]\n{"input_ids": [3]}\n'),
        ("p.json", "[[1, 2], [3]]"),
        ("p.csv", "1, 2\n3\n"),
        ("p.csv", 'input_ids\n"[1, 2]"\n3\n'),
    ],
)
def test_every_format_gives_the_same_token_ids(read, name, text):
    assert read(name, text) == ((1, 2), (3,))


@pytest.mark.parametrize(
    "line", ["{", "7", '""', "[]", "[1.5]", "[-1]", "[true]", '{"q": "a"}', '"\\ud800"', "[" * 9999]
)
def test_a_bad_line_is_named(read, line):
    with pytest.raises(InputError, match="line 2"):
        read("p.jsonl", f'"fine"\n{line}\n')


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.txt", "\n", "no prompts"),
        ("p.csv", "", "no prompts"),
        ("p.json", '["a",]', "not valid JSON"),
        ("p.json", '["a", 7]', "entry 2"),
        ("p.csv", "question,answer\na,b\n", "none of the columns prompt, text"),
        ("p.csv", "prompt\nyes, or no?\n", "line 2: 2 cells under 1 columns"),
        ("p.yaml", "- a\n", "not read from .yaml"),
        ("p.txt", "long\0\0", "NUL bytes"),
        ("p.txt", "a\n" * (MAX_PROMPTS + 1), "over 10,000 prompts"),
        ("p.txt", "a " * (6 << 20), "line 1: a prompt has 12,582,912 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_cannot_be_used_says_why(read, name, text, message):
    with pytest.raises(InputError, match=message):
        read(name, text)
