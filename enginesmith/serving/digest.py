"""The part of a release's key that stands for the code in its Triton repository."""

import ast
import inspect
import textwrap
from pathlib import Path

from enginesmith.engine.info import EngineInfo
from enginesmith.hashing import key_of
from enginesmith.serving.installation import PINS

_WRITERS = ("backend", "configs", "paths", "repository", "signatures")
_WITHOUT_EFFECT = ("annotation", "returns", "kind")


def code_digest(package: Path = Path(__file__).parent) -> str:
    """Digest the code that a repository holds or is written by, leaving out what never runs."""
    paths = [package / f"{name}.py" for name in _WRITERS] + sorted(package.glob("models/*.py"))
    sources = [path.read_text(encoding="utf-8") for path in paths]
    sources.append(textwrap.dedent(inspect.getsource(EngineInfo.request_limits)))
    return key_of([PINS, *(_behaviour(ast.parse(source)) for source in sources)])


def _behaviour(node: object) -> object:
    """Return a syntax tree as JSON values, without docstrings and type annotations.

    Empty fields are left out too, because each new Python adds some; `ast.dump` would show them.
    """
    if isinstance(node, list):
        return [_behaviour(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = {k: _behaviour(v) for k, v in ast.iter_fields(node) if k not in _WITHOUT_EFFECT}
    return [type(node).__name__, {k: v for k, v in fields.items() if v not in ("None", [])}]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
