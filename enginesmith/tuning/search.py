"""Plans the candidates, sends them through the pipeline, and gathers what was measured."""

import logging
from collections.abc import Callable, Sequence
from itertools import starmap
from pathlib import Path
from typing import Any

from enginesmith.bench import BenchResult
from enginesmith.errors import GateError, InputError, StageError
from enginesmith.hashing import key_of
from enginesmith.pipeline.chain import inputs_of
from enginesmith.pipeline.context import Options
from enginesmith.pipeline.plan import Plan
from enginesmith.pipeline.stage import total_timing
from enginesmith.pipeline.start import BuildRequest, plan_run
from enginesmith.pipeline.summary import Failure, RunSummary
from enginesmith.recipe import Recipe, parse_recipe
from enginesmith.recipe.variants import lay_over
from enginesmith.registry.compare import changes, describe
from enginesmith.store import Store
from enginesmith.toolchains.flags import read_flags
from enginesmith.tuning.proposals import Keys, pinned_workload, propose
from enginesmith.tuning.result import Candidate, Tuning, choose

log = logging.getLogger(__name__)

Builder = Callable[[Sequence[BuildRequest]], list[RunSummary]]


def tune(
    recipes: Sequence[Recipe], store: Store, options: Options, budget: int, build: Builder
) -> Tuning:
    """Choose among a recipe and the changes proposed for it, or among its several variants.

    At most `budget` candidates go to `build`. Those that are cached count too, so a run that is
    repeated tries the same ones.
    """
    start, of_variants = recipes[0], len(recipes) > 1
    _check_comparable(recipes)

    def plan(recipe: Recipe) -> Plan:
        return plan_run(recipe, store, options).plan

    pins = pinned_workload(plan(start))
    first = plan(_changed(start, pins))
    if of_variants:
        forms = {str(recipe.variant_name): (recipe, pins) for recipe in recipes}
    else:
        proposals: dict[str, Keys] = {"start": {}, **propose(first)}
        forms = {name: (start, keys | pins) for name, keys in proposals.items()}

    candidates, requests, seen = [], list[BuildRequest](), dict[str, str]()
    for name, (base, keys) in forms.items():
        candidate = Candidate(name=name, keys=keys)
        try:
            recipe = _changed(base, keys)
            found = changes(_comparable(_changed(start, pins)), _comparable(recipe))
            candidate = candidate.model_copy(update={"changes": tuple(starmap(describe, found))})
            planned = plan(recipe)
        except InputError as error:
            candidates.append(candidate.placed("ruled out", str(error)))
            continue
        if (twin := seen.setdefault(_identity(planned), name)) != name:
            candidate = candidate.placed("ruled out", f"It would build the same as '{twin}'.")
        elif len(requests) >= budget:
            candidate = candidate.placed("over budget", "Raise --budget to try it.")
        else:
            own = {
                "candidate": name,
                "reproduce": f"{options.reproduce}  # with the keys of {name}",
            }
            requests.append(BuildRequest(recipe, options.model_copy(update=own)))
        candidates.append(candidate.model_copy(update={"gpus": planned.ranks * planned.on_gpu}))

    names = [str(request.options.candidate) for request in requests]
    log.info("Trying %d of %d candidates: %s", len(names), len(candidates), ", ".join(names))
    runs, counted = dict(zip(names, build(requests), strict=True)), set[str]()
    chosen = choose([_after(c, runs[c.name], counted) if c.name in runs else c for c in candidates])
    return Tuning(
        name=start.name,
        variant=None if of_variants else start.variant_name,
        of_variants=of_variants,
        target=first.target,
        candidates=tuple(chosen),
        failure=_failure(chosen, runs[names[0]]),
    )


def _check_comparable(recipes: Sequence[Recipe]) -> None:
    if len(gpus := {recipe.toolchain.gpu or "the CPU" for recipe in recipes}) > 1:
        raise InputError(
            f"The variants are for {' and '.join(sorted(gpus))}, and speed on one says nothing "
            "of the other. Name the one to tune with --variant."
        )
    if any(recipe.benchmark and recipe.benchmark.rounds < 2 for recipe in recipes):
        raise InputError(
            "benchmark.rounds is 1, which cannot tell a lead from noise. Set it to 3 or more."
        )


def _changed(recipe: Recipe, keys: Keys) -> Recipe:
    """A loaded recipe's paths are absolute, so the folder does not matter."""
    return parse_recipe(lay_over(recipe.written(), keys), Path("/"), variant=recipe.variant)


def _comparable(recipe: Recipe) -> dict[str, Any]:
    data = recipe.model_dump(mode="json", exclude={"variant": True, "serving": {"notes"}})
    return data | {"build": read_flags(recipe.build)}


def _identity(plan: Plan) -> str:
    return key_of(
        {stage: inputs for stage, inputs in inputs_of(plan).items() if stage != "publish"}
    )


def _after(candidate: Candidate, run: RunSummary, counted: set[str]) -> Candidate:
    """Return the candidate with its run's results. Outputs in `counted` are paid for already."""
    own = [timing for output, timing in run.timings.items() if output not in counted]
    counted.update(run.timings)
    candidate = candidate.model_copy(
        update={"run": run.id if run.results else None, **total_timing(own)}
    )
    if run.failure:
        is_wrong = run.report and run.report.meta["verdict"] == "wrong"
        return candidate.placed("wrong" if is_wrong else "failed", run.failure.message)
    return candidate.model_copy(update={"benchmark": BenchResult.model_validate(run.benchmark)})


def _failure(candidates: Sequence[Candidate], first: RunSummary) -> Failure | None:
    """Return why nothing won, if nothing did."""
    if any(each.outcome == "best" for each in candidates):
        return None
    if any(each.benchmark for each in candidates):
        advice = "Drop the loads that miss them from `benchmark`, raise the limits, or add GPUs."
        return Failure.of(GateError(f"No candidate meets the limits at every load. {advice}"))
    cause = first.failure or Failure.of(StageError())
    return Failure(kind=cause.kind, message=f"No candidate could be measured. {cause.message}")
