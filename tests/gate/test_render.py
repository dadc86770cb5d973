"""Every form of the report shows the failure, and keeps prompts and model output as text."""

import io
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from enginesmith.gate.render import markdown, terminal, write_report
from enginesmith.gate.report import Report
from tests.drills import faults
from tests.gate.support import Dead, Gate, eager, faulty

ODD = "<img src=x> [red]a[/b] | `b` *c* [d](http://e.test) \x1b[2J\n# f"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= set(attributes)

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def report(loaded_bundle, tiny_model, tiny_adapters, tmp_path_factory):
    gate = Gate(loaded_bundle, tiny_model, tmp_path_factory.mktemp("gate"), adapters=tiny_adapters)
    return gate(
        eager(),
        faulty(faults.adapter_scaled, 0, name="cpp"),
        Dead("triton", ODD, log=ODD),
        settings={"suite": "none", "prompts": [ODD]},
        title=ODD,
        reproduce="enginesmith build 'my recipe.yaml'",
    )


def test_the_page_is_self_contained_and_marks_the_first_bad_token(report, tmp_path):
    write_report(report.model_copy(update={"stages": {"build": {"wall_seconds": 12.5}}}), tmp_path)
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert {"mark", "svg", "polyline"} <= set(page.tags)
    assert not {"img", "script", "link"} & set(page.tags)
    assert all(value.startswith("#") for name, value in page.attributes if name in ("href", "src"))
    assert ODD.replace("\x1b", "\\x1b") in page.text
    for words in (
        "is not applied",
        "COULD NOT RUN",
        "enginesmith build 'my recipe.yaml'",
        "12.5 s",
    ):
        assert words in page.text


def test_the_json_reads_back(report, tmp_path):
    write_report(report, tmp_path)
    assert Report.model_validate_json((tmp_path / "report.json").read_bytes()) == report


def test_markdown_stays_text(report):
    page = Page(MarkdownIt().enable("table").render(markdown(report)))
    assert not {"img", "a", "em", "h1", "code"} & set(page.tags)
    assert page.tags.count("th") == 5
    assert "<img src=x> [red]a[/b] | `b` *c*" in page.text
    assert page.text.index("is not applied") < page.text.index("noise floor")
    assert "&#" not in markdown(report)


def test_the_terminal_gets_no_markup_or_escape_from_text(report):
    console = Console(file=io.StringIO(), width=300)
    console.print(terminal(report))
    shown = console.file.getvalue()
    assert "\x1b" not in shown
    for words in ("[red]a[/b]", "WRONG", "first bad token", "fix: "):
        assert words in shown


def test_the_page_has_its_date_and_sources_and_explains_a_missing_reference_answer(gate, tmp_path):
    runtime = eager(edit=lambda _, answer: {"output_ids": answer.output_ids[::-1]})
    many = {"suite": "none", "prompts": [f"Story {number}:" for number in range(10)]}
    report = gate(runtime, settings=many, adapters={}, sources={"engine key": "c0ffee"})
    write_report(report, tmp_path)
    text = Page((tmp_path / "report.html").read_text(encoding="utf-8")).text
    for words in (
        f"Judged at {report.judged_at[:10]}T",
        "c0ffee",
        "Not generated",
        "Checks failed",
    ):
        assert words in text
    samples = report.runtimes["python"].checks["your prompts"].samples
    assert sum(sample.reference_answer is not None for sample in samples) == 8


def test_a_secret_in_a_prompt_or_an_answer_is_not_published(gate, tmp_path):
    secret = "hf_" + "a1" * 15
    ids = tuple(gate.job.tokens.tokenizer.encode(secret, add_special_tokens=False))
    settings = {"suite": "none", "prompts": [f"Use {secret}"], "max_new_tokens": len(ids)}
    runtime = eager(edit=lambda *_: {"output_ids": ids})
    write_report(gate(runtime, adapters={}, settings=settings), tmp_path)
    stored = Report.model_validate_json((tmp_path / "report.json").read_bytes())
    (sample,) = stored.runtimes["python"].checks["your prompts"].samples
    assert (sample.prompt, "".join(sample.pieces)[:10]) == ("Use [redacted]", "[redacted]")
    assert secret not in Page((tmp_path / "report.html").read_text(encoding="utf-8")).text
