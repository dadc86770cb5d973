"""What the checks of a candidate are keyed on."""

from types import SimpleNamespace

from enginesmith.pipeline import candidate


def test_shipped_weights_and_their_original_both_count(monkeypatch):
    monkeypatch.setattr(candidate, "checkpoint_key", str)

    def digest(original, **files):
        parts = [SimpleNamespace(folders=list(files))]
        plan = SimpleNamespace(model=original, adapters=[], parts=parts)
        contents = files | {"tokenizer": "t"}
        records = {name: SimpleNamespace(content=each) for name, each in contents.items()}
        return candidate.Candidate(plan, records).digests["model"]

    assert digest("a", engine="e") == "a"
    assert len({digest("a", model="x"), digest("a", model="y"), digest("b", model="x")}) == 3
