"""Format 1's own code meets a name with variants."""

import pytest

from enginesmith.store import layout, open_store
from tests.compatibility import released
from tests.support.cli import enginesmith
from tests.support.releases import A100, publish, publish_variants, read_files

pytestmark = pytest.mark.system


def test_it_refuses_the_name_and_changes_nothing_of_it(tmp_path):
    code = released.extract_released_code(tmp_path / "code")
    store = open_store(str(tmp_path / "store"))
    publish(store, name="other")
    publish(store)
    tp2 = publish_variants(store, {"tp2": (A100, 2), "tp1": (A100, 1)})["tp2"]

    def old(line, expect=2):
        words = [*line.split(), "--store", store.location]
        return enginesmith(*words, expect=expect, env=code, cwd=tmp_path).stderr

    def refuses(*lines):
        before = read_files(tmp_path / "store" / "releases")
        for line in lines:
            assert "Upgrade enginesmith" in old(line), line
        assert read_files(tmp_path / "store" / "releases") == before

    old("fetch other other", expect=0)
    refuses(
        "fetch llama dest",
        f"promote llama@{tp2.id} prod",
        "verify llama --repair",
        "gc --keep 0 --keep-days 0 --grace-seconds 0",
    )
    store.backend.delete([layout.catalog("llama")])
    refuses("verify llama --repair")  # it would list the variants without their names
