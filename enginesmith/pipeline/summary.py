"""What a run did, stage by stage. It is shown in Prefect, printed by `build`, and stored."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal, Self

from enginesmith import errors
from enginesmith.hashing import key_of
from enginesmith.machine import Target
from enginesmith.recipe.schema import Variant
from enginesmith.redaction import redact
from enginesmith.registry import Outcome, Registry
from enginesmith.store import Record, StageOutput, Store
from enginesmith.values import Value

State = Literal["ran", "cached", "skipped", "failed"]

# The rows that the JSON of `plan` and `build` always has, in their order.
_ROWS = ("download", "convert", "build", "lora", "validate")
_KINDS = (errors.InputError, errors.IntegrityError, errors.GateError, errors.TransientError)
_CHANNEL_NEWS = {
    "moved": "now points at it",
    "unchanged": "already points at it",
    "held": "was rolled back, and stays",
    "superseded": "stays, because it was moved after this run began",
}


class Failure(Value):
    """An error as a value, which can go from one process to another."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: Exception) -> Self:
        kind = next((kind for kind in _KINDS if isinstance(error, kind)), errors.StageError)
        expected = isinstance(error, errors.EnginesmithError)
        return cls(kind=kind.__name__, message=str(error) if expected else redact(repr(error)))

    @classmethod
    def of_variants(cls, failures: Mapping[str, Self | None]) -> Self | None:
        """Return one failure that tells of every variant that has one, or None if none has."""
        failed = {name: failure for name, failure in failures.items() if failure}
        if not failed:
            return None
        kinds = {failure.kind for failure in failed.values()}
        lines = [f"{len(failed)} of {len(failures)} variants failed."] if len(failures) > 1 else []
        lines += [f"variant {name}: {failure.message}" for name, failure in failed.items()]
        kind = kinds.pop() if len(kinds) == 1 else errors.StageError.__name__
        return cls(kind=kind, message="\n".join(lines))

    def error(self) -> errors.EnginesmithError:
        kinds = {kind.__name__: kind for kind in _KINDS}
        return kinds.get(self.kind, errors.StageError)(self.message)

    @property
    def headline(self) -> str:
        return self.message.partition("\n")[0]


class StageResult(Value):
    """What became of one stage."""

    name: str
    label: str
    state: State
    reasons: tuple[str, ...] = ()
    """Why it had to run."""
    worker: str | None = None
    seconds: float | None = None
    records: dict[str, Record] = {}
    """By role, its outputs and those of the stages that it needed."""
    failure: Failure | None = None
    log: str = ""


class RunSummary(Value):
    """One run of one recipe. A run that failed in planning has only its name and the failure."""

    id: str
    name: str
    variant: Variant | None = None
    started_at: datetime
    target: Target | None = None
    keys: dict[str, str] = {}
    warnings: tuple[str, ...] = ()
    results: tuple[StageResult, ...] = ()
    release: str | None = None
    previous_release: str | None = None
    """The release that the channel held when the run began."""
    channel: str = "latest"
    channel_outcome: Outcome | None = None
    report: Record | None = None
    """The gate's report and the runtimes' logs."""
    benchmark: dict[str, Any] | None = None
    timings: dict[str, dict[str, float]] = {}
    """By the key of each output, what making it cost, also where an earlier run paid that."""
    failure: Failure | None = None

    @property
    def variant_name(self) -> str | None:
        return self.variant.name if self.variant else None

    @property
    def states(self) -> dict[str, State]:
        """The state of each row. Stages that share a name give it their most telling state."""
        order: list[State] = ["failed", "ran", "skipped", "cached"]
        states: dict[str, State] = {}
        for name in dict.fromkeys([*_ROWS[:-1], *(result.name for result in self.results), *_ROWS]):
            found = [result.state for result in self.results if result.name == name]
            states[name] = min(found, key=order.index, default="skipped")
        return states

    @property
    def document(self) -> dict[str, Any]:
        """What `build --json` prints, and the flows return."""
        shown = {"label", "state", "reasons", "worker", "seconds"}
        return {
            "name": self.name,
            "variant": self.variant_name,
            "run": self.id,
            "release": self.release,
            "target": self.target and self.target.model_dump(),
            "keys": self.keys,
            "stages": self.states,
            "tasks": [result.model_dump(mode="json", include=shown) for result in self.results],
            "channel": {"name": self.channel, "outcome": self.channel_outcome},
            "warnings": list(self.warnings),
        }

    def save(self, store: Store, as_last: bool = True) -> None:
        """Keep it for `enginesmith report`, under its id and, if asked, as its name's last run."""
        made = StageOutput(meta=self.model_dump(mode="json"))
        store.put("run", self.id, None, made, replace=True)
        if not as_last:
            return
        store.put("last-run", self.name, None, made, replace=True)
        if self.variant:
            store.put("last-run", key_of([self.name, self.variant.name]), None, made, replace=True)

    def save_refusal(self, store: Store) -> Self:
        """Keep a run that failed before any stage, where `report` would show an earlier one."""
        with suppress(errors.EnginesmithError):  # the store may be why it failed
            if Registry(store).catalog(self.name).releases or store.lookup("last-run", self.name):
                self.save(store)
        return self


class BuildOutcome(Value):
    """What became of one `build`. Commands and workers of any version share this format."""

    result: dict[str, Any] | None
    """The JSON document. None if a recipe without variants could not be planned."""
    report: Record | None
    failure: Failure | None
    reports: dict[str, Record] = {}
    """By variant, the gate's report."""

    @classmethod
    def of(cls, runs: Sequence[RunSummary]) -> Self:
        """Combine the runs of a recipe's variants, or take the one run of a recipe without any."""
        if (first := runs[0]).variant is None:
            result = first.document if first.results else None
            return cls(result=result, report=first.report, failure=first.failure)
        named = {str(run.variant_name): run for run in runs}
        documents = {
            name: run.document | {"error": run.failure and run.failure.message}
            for name, run in named.items()
        }
        return cls(
            result={"name": first.name, "variants": documents},
            report=None,
            failure=Failure.of_variants({name: run.failure for name, run in named.items()}),
            reports={name: run.report for name, run in named.items() if run.report},
        )


def describe_release(document: dict[str, Any]) -> str:
    """Return a run's release as `fetch` takes it, and what became of the channel."""
    if document["release"] is None:
        return "nothing, as `tune` does not publish"
    channel = document["channel"]
    news = channel["outcome"] and f" ({channel['name']} {_CHANNEL_NEWS[channel['outcome']]})"
    return f"{document['name']}@{document['release'][:12]}{news or ''}"
