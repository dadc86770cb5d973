"""Speed, measured once the gate has passed."""

from pathlib import Path

from enginesmith.pipeline.candidate import Candidate
from enginesmith.pipeline.job import Job
from enginesmith.store import Made


def benchmark(job: Job) -> None:
    from enginesmith.bench import run_benchmark

    settings, ranks = job.plan.recipe.benchmark, job.plan.ranks
    assert settings is not None
    candidate = Candidate.of(job)

    def measure(_: Path) -> Made:
        job.toolchain.measure(ranks, to_build=False)
        with candidate.bundle() as bundle, job.store.scratch() as workdir:
            result = run_benchmark(bundle, job.toolchain, settings, workdir)
        return Made(meta={"result": result.model_dump(mode="json")})

    job.produce("benchmark", "benchmark", candidate.benchmark_key, measure, gpus=ranks)
    job.redo.discard("benchmark")
