"""The stored files that would become a release, and how they are put before the gate."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from enginesmith.engine.runtime import Bundle
from enginesmith.gate.job import GateJob
from enginesmith.hashing import key_of
from enginesmith.pipeline.bundle import link_folders
from enginesmith.pipeline.context import Context
from enginesmith.pipeline.plan import Plan
from enginesmith.pipeline.provenance import describe_source
from enginesmith.pipeline.stage import Inputs, Records, stage_key
from enginesmith.pipeline.stages.build import engine_key
from enginesmith.pipeline.stages.convert import checkpoint_key
from enginesmith.pipeline.stages.download import original_files
from enginesmith.pipeline.stages.lora import Lora
from enginesmith.registry.manifest import TRITON_TEMPLATE_FOLDER
from enginesmith.store import Record, StageOutput, Store


def candidate_folders(plan: Plan) -> list[str]:
    """Return the folders of a release that a runtime reads. Each is also its record's role."""
    adapters = [f"adapters/{name}" for name in plan.adapters]
    return [*(folder for part in plan.parts for folder in part.folders), *adapters, "tokenizer"]


@dataclass(frozen=True)
class Candidate:
    """A plan's engines, adapters and tokenizer. Checks are keyed on the digests of these files."""

    plan: Plan
    records: Records

    @classmethod
    def if_complete(cls, plan: Plan, records: Records) -> Self | None:
        """Return the candidate, or None while some of its files are still to be made."""
        return cls(plan, records) if records.keys() >= set(candidate_folders(plan)) else None

    @property
    def parts(self) -> dict[str, Record]:
        return {folder: self.records[folder] for folder in candidate_folders(self.plan)}

    @property
    def digests(self) -> dict[str, str]:
        digests = {folder: record.content for folder, record in self.parts.items()}
        # The reference is part of a verdict too, and equal files can come from unequal sources.
        for name in self.plan.adapters:
            folder = f"adapters/{name}"
            digests[folder] = key_of([digests[folder], Lora(self.plan, name).key])
        original = checkpoint_key(self.plan.model)
        shipped = digests.get("model")  # a release without an engine has its weights there
        return digests | {"model": key_of([shipped, original]) if shipped else original}

    def key(self, inputs: Inputs) -> str:
        """Return the cache key of something that is made from these files and `inputs`."""
        return stage_key({"files": self.digests, **inputs})

    @contextmanager
    def bundle(self, store: Store) -> Iterator[Bundle]:
        """Yield the files, laid out like a fetched release."""
        folders = {name: store.materialize(record) for name, record in self.parts.items()}
        with store.scratch() as root:
            bundle = link_folders(root, folders)
            if template := self.records.get(TRITON_TEMPLATE_FOLDER):
                bundle.triton_template_dir.symlink_to(store.materialize(template))
            yield bundle

    @contextmanager
    def gate_job(self, context: Context) -> Iterator[GateJob]:
        """Yield the gate's job for these files, with their originals beside them."""
        plan, store, records = self.plan, context.store, self.records
        checkpoint, draft_tokenizer = records.get("checkpoint"), records.get("draft tokenizer")
        with ExitStack() as stack:
            originals: dict[str, Path] = {
                name: stack.enter_context(original_files(context, records, source))
                for name, source in plan.sources.items()
                if name != "draft"
            }
            yield GateJob(
                bundle=stack.enter_context(self.bundle(store)),
                runtimes=plan.load_runtimes(),
                settings=plan.recipe.gate,
                model_dir=originals["model"],
                adapters={name: originals[f"adapters/{name}"] for name in plan.adapters},
                merged=[path for name, path in originals.items() if name.startswith("merged/")],
                workdir=stack.enter_context(store.scratch()),
                digests=self.digests | {"serving": stage_key({"serving": plan.serving})},
                sources={name: describe_source(s.provenance) for name, s in plan.sources.items()}
                | {"engine key": engine_key(plan.model)},
                checkpoint=(lambda: store.materialize(checkpoint)) if checkpoint else None,
                draft_tokenizer=store.materialize(draft_tokenizer) if draft_tokenizer else None,
                reproduce=context.options.reproduce,
                title=plan.name,
            )


@dataclass(frozen=True)
class StoredVerdicts:
    """The gate's cache of verdicts, kept in the store."""

    context: Context

    def get(self, key: str) -> dict[str, Any] | None:
        if self.context.options.checks_again:
            return None
        record = self.context.store.lookup("verdict", key)
        return record.meta if record else None

    def put(self, key: str, verdict: dict[str, Any]) -> None:
        self.context.store.put("verdict", key, None, StageOutput(meta=verdict), replace=True)
