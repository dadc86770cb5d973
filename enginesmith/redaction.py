"""Keeps tokens and keys out of logs, reports and subprocesses."""

import os
import re

_SECRET_VARIABLE = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|ACCESS_KEY(_ID)?|API_KEY|AUTH_STRING)($|_)"
)
_SECRET_TEXT = re.compile(
    r"\bhf_[A-Za-z0-9]{20,}"
    r"|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b"
    r"|(?<=X-Amz-Signature=)\w+"
    r"|(?<=X-Amz-Security-Token=)[^&\s]+"
    r"|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)"
)
_SHORTEST_SECRET = 8  # shorter values, such as "1" or "true", would blank out ordinary text
_registered: set[str] = set()


def register_secret(value: str) -> None:
    """Also hide a secret that did not come from the environment."""
    _registered.add(value)


def redact(text: str) -> str:
    from_environment = {v for name, v in os.environ.items() if _SECRET_VARIABLE.search(name)}
    for secret in sorted(from_environment | _registered, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "[redacted]")
    return _SECRET_TEXT.sub("[redacted]", text)


def environment_without_secrets() -> dict[str, str]:
    return {name: v for name, v in os.environ.items() if not _SECRET_VARIABLE.search(name)}
