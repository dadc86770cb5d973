"""The stored files that would become a release. Verdicts are keyed on their digests."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from enginesmith.engine.runtime import Bundle
from enginesmith.hashing import key_of
from enginesmith.pipeline.bundle import assemble_bundle
from enginesmith.pipeline.job import Job
from enginesmith.pipeline.plan import Plan, stage_key
from enginesmith.store import Record, Store


def part_keys(plan: Plan) -> dict[str, tuple[str, str]]:
    """The kind and key of the record behind each folder that a runtime reads."""
    return {
        **{part.folder: ("engine", part.engine_key) for part in plan.parts},
        **{f"adapters/{name}": ("adapter", plan.adapter_key(name)) for name in plan.adapters},
        "tokenizer": ("tokenizer", plan.model.tokenizer_key),
    }


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    store: Store
    parts: dict[str, Record]

    @classmethod
    def of(cls, job: Job) -> "Candidate":
        parts = {folder: job.record(*key) for folder, key in part_keys(job.plan).items()}
        return cls(job.plan, job.store, parts)

    @property
    def digests(self) -> dict[str, str]:
        digests = {folder: record.content for folder, record in self.parts.items()}
        # The reference is part of a verdict too, and equal files can come from unequal sources.
        for name in self.plan.adapters:
            folder = f"adapters/{name}"
            digests[folder] = key_of([digests[folder], self.plan.adapter_key(name)])
        return digests | {"model": self.plan.model.checkpoint_key}

    @property
    def serving_key(self) -> str:
        return stage_key({"files": self.digests, "serving": self.plan.serving})

    @property
    def validation_key(self) -> str:
        return stage_key({"files": self.digests, **self.plan.inputs["validate"]})

    @property
    def benchmark_key(self) -> str:
        return stage_key({"files": self.digests, "settings": self.plan.inputs["benchmark"]})

    @contextmanager
    def bundle(self) -> Iterator[Bundle]:
        folders = {name: self.store.materialize(record) for name, record in self.parts.items()}
        with self.store.scratch() as root:
            yield assemble_bundle(
                root,
                engine=folders["engine"],
                tokenizer=folders["tokenizer"],
                adapters={name: folders[f"adapters/{name}"] for name in self.plan.adapters},
                draft=folders.get("draft"),
            )
