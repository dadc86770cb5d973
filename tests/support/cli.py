"""Runs the real command, as a user would."""

import json
import os
import subprocess
import sys


def enginesmith(*arguments, expect=0, env=None, cwd=None):
    """Run it and check its exit status. An expected failure must show no traceback."""
    result = subprocess.run(
        [sys.executable, "-m", "enginesmith", *map(str, arguments)],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        cwd=cwd,
    )
    assert result.returncode == expect, result.stdout + result.stderr
    assert expect != 2 or "Traceback" not in result.stderr, result.stderr
    return result


def enginesmith_json(*arguments, **options):
    return json.loads(enginesmith(*arguments, "--json", **options).stdout)
