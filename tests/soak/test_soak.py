"""A short soak. `python -m tests.soak` runs a long one."""

import pytest

from enginesmith.registry import reconcile
from enginesmith.registry.garbage import Survey
from tests.soak.machine import STEPS, Machine

pytestmark = pytest.mark.integration


@pytest.mark.parametrize(("kind", "steps"), [("folder", 300), ("minio", 60)])
def test_no_rule_is_broken(request, tmp_path, kind, steps):
    machine = Machine(request.getfixturevalue(f"{kind}_location"), tmp_path / "dest", seed=1)
    machine.run(steps)
    assert kind == "minio" or all(machine.outcomes[step, "done"] for step in STEPS)


@pytest.mark.parametrize(
    ("owner", "name", "broken", "noticed"),
    [
        (reconcile, "read_revocation", lambda *_: None, "revo"),
        (Survey, "kept_releases", lambda *_: set(), "retained, and is gone"),
    ],
)
def test_the_soak_notices_a_broken_registry(
    folder_location, tmp_path, monkeypatch, owner, name, broken, noticed
):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match=noticed):
        Machine(folder_location, tmp_path / "dest", seed=1).run(300)
