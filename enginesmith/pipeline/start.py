"""From a recipe to a job, and jobs that have nothing left to run."""

from enginesmith.pipeline.job import Job, Options
from enginesmith.pipeline.planning import make_plan
from enginesmith.pipeline.preflight import check_machine, check_tokenizer
from enginesmith.pipeline.progress import pending_stages
from enginesmith.recipe import Recipe
from enginesmith.registry import Registry, check_channel
from enginesmith.store import Store


def start_job(recipe: Recipe, store: Store, options: Options, *, download: bool = True) -> Job:
    started_at = store.now()
    check_channel(options.channel)
    Registry(store).check_toolchain(recipe.name, recipe.toolchain.name)
    return Job(make_plan(recipe, store, download=download), store, options, started_at)


def needs_work(job: Job) -> bool:
    """Notes what is cached, and checks that the rest can be done."""
    pending = pending_stages(job)
    job.note_cached(set(job.stages) - pending - {"publish"})
    if "validate" in pending:
        check_tokenizer(job)
    if not job.options.use_pools:
        check_machine(job, pending)
    return bool(pending)
