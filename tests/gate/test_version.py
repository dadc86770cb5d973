"""A stored pass must not outlive the rules that gave it."""

import ast
import hashlib
from pathlib import Path

from enginesmith import gate
from enginesmith.gate.settings import JUDGE_VERSION

DECIDING = ("judge/*.py", "reference/*.py", "diagnosis/*.py", "suite.py", "prompts.py")
DECIDING += ("../serving/front/release.py",)  # how chats and stop strings are read is in no key
DIGESTS = {2: "2f440ac0a68dc809", 3: "fa4f35bfdc2fe6a2"}


def code_lines(path):
    """Leaves out comments, docstrings and blank lines, which change no verdict."""
    source = path.read_text(encoding="utf-8")
    lines = source.splitlines()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            lines[node.lineno - 1 : node.end_lineno] = [""] * (node.end_lineno - node.lineno + 1)
    return [
        code for line in lines if (code := line.partition("  # ")[0].rstrip()) and code[0] != "#"
    ]


def test_the_version_rises_with_the_rules_and_the_suite():
    files = sorted(path for each in DECIDING for path in Path(gate.__file__).parent.glob(each))
    code = "\n".join(line for path in files for line in code_lines(path))
    digest = hashlib.sha256(code.encode()).hexdigest()[:16]
    assert DIGESTS.get(JUDGE_VERSION) == digest, (
        f"The code that decides verdicts changed. Raise JUDGE_VERSION, and add {digest!r} to "
        "DIGESTS under the new number. Replace the old digest only if no verdict can change."
    )
