import pytest

from enginesmith.errors import GateError
from enginesmith.redaction import printable, redact_document

TOKEN = "hf_" + "a1B2" * 9


def test_a_document_is_redacted_at_every_depth(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "not-shaped-like-a-key")
    document = {"prompts": [{"text": f"use {TOKEN}"}, ("not-shaped-like-a-key", 1.5, None)]}
    assert redact_document(document) == {
        "prompts": [{"text": "use [redacted]"}, ["[redacted]", 1.5, None]]
    }


@pytest.mark.parametrize("show", [printable, lambda text: str(GateError(text))])
def test_what_people_are_shown_holds_no_secret_and_cannot_steer_a_terminal(show):
    shown = show(f"bad \x1b[2J\r\x9b\u202e\ud800 {TOKEN}\n\tcafé 👩\u200d💻")
    assert shown == "bad \\x1b[2J\\r\\x9b\\u202e\\ud800 [redacted]\n\tcafé 👩\u200d💻"
    assert show(shown) == shown
