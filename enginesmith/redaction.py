"""Keeps secrets out of logs, reports and subprocesses, and control codes off terminals."""

import os
import re
from typing import Any

_SECRET_VARIABLE = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|ACCESS_KEY(_ID)?|API_KEY|SIGNING_KEY|AUTH_STRING)($|_)"
)
_SECRET_TEXT = re.compile(
    r"\bhf_[A-Za-z0-9]{20,}"
    r"|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*(?:-----END [A-Z ]*-----)?"
    r"|(?<=X-Amz-Signature=)\w+"
    r"|(?<=X-Amz-Security-Token=)[^&\s]+"
    r"|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)"
)
_SHORTEST_SECRET = 8  # shorter values, such as "1" or "true", would blank out ordinary text
# Control codes other than tab and line feed, marks that reorder a line, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_registered: set[str] = set()


def register_secret(value: str) -> None:
    """Also hide a secret that did not come from the environment."""
    _registered.add(value)


def redact(text: str) -> str:
    """Replace this process's secrets, and whatever looks like a token, with "[redacted]"."""
    return _redact(text, _secrets())


def redact_document(document: Any) -> Any:
    """Redact every string in a JSON document. Call it on whatever is stored for people to read."""
    secrets = _secrets()

    def walk(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: walk(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [walk(item) for item in value]
        return _redact(value, secrets) if isinstance(value, str) else value

    return walk(document)


def printable(text: str) -> str:
    """Redact text, and spell out whatever could steer a terminal. Line feeds and tabs stay."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], redact(text))


def environment_without_secrets() -> dict[str, str]:
    """This process's environment, for a subprocess that has no use for its credentials."""
    return {name: v for name, v in os.environ.items() if not _SECRET_VARIABLE.search(name)}


def _secrets() -> list[str]:
    found = _registered | {os.environ[name] for name in os.environ if _SECRET_VARIABLE.search(name)}
    return sorted((s for s in found if len(s) >= _SHORTEST_SECRET), key=len, reverse=True)


def _redact(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "[redacted]")
    return _SECRET_TEXT.sub("[redacted]", text)
