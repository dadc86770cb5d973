"""The benchmark stage."""

import math
from pathlib import Path

from enginesmith.bench.settings import BenchSettings
from enginesmith.pipeline.candidate import Candidate
from enginesmith.pipeline.context import Context, Options
from enginesmith.pipeline.stage import Inputs, Output, Records, Stage, estimate_for
from enginesmith.pipeline.stages.judge import passed
from enginesmith.store import StageOutput
from enginesmith.toolchains.estimates import Estimate


class Benchmark(Stage):
    """Measures the speed of files that have passed the gate."""

    name = "benchmark"
    step = "validate"
    reads = ("build", "package", "lora")
    decides_release = True

    @property
    def settings(self) -> BenchSettings:
        assert self.plan.recipe.benchmark is not None
        return self.plan.recipe.benchmark

    @property
    def resources(self) -> Estimate:
        needs = estimate_for(self.plan, "validate")
        seconds = needs.timeout_seconds + math.ceil(self.settings.timeout_seconds)
        return needs.model_copy(update={"timeout_seconds": seconds})

    @property
    def inputs(self) -> Inputs:
        is_served = self.settings.under_load or self.settings.runtime
        serving = (
            {"serving": self.plan.serving} if is_served or not self.plan.target.has_engine else {}
        )
        return self.settings.identity() | serving

    def outputs(self, records: Records) -> dict[str, Output]:
        if candidate := Candidate.if_complete(self.plan, records):
            key = candidate.key({"settings": self.inputs})
            return {"benchmark": Output("benchmark", key, self._measure)}
        return {}

    def is_forced(self, options: Options) -> bool:
        return options.checks_again

    def has_work(self, context: Context, records: Records) -> bool:
        blocked = "validation" in records and not passed(records["validation"])
        return "benchmark" not in records and not blocked

    def _measure(self, context: Context, records: Records, _: Path) -> StageOutput:
        from enginesmith.bench.run import run_benchmark

        store, serving = context.store, self.plan.recipe.serving if self.plan.serving else None
        context.toolchain.measure(self.plan.ranks, to_build=False)
        with Candidate(self.plan, records).bundle(store) as bundle, store.scratch() as workdir:
            result = run_benchmark(bundle, context.toolchain, self.settings, workdir, serving)
        return StageOutput(meta={"result": result.model_dump(mode="json")})
