"""What every stage of one run is given. Nothing in it changes during the run."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from enginesmith.pipeline.plan import Plan
from enginesmith.registry import Registry
from enginesmith.store import Store
from enginesmith.toolchains import load_toolchain
from enginesmith.toolchains.interface import Toolchain
from enginesmith.values import Value


class Options(Value):
    """What a run was asked for, besides its recipe."""

    reproduce: str = "enginesmith build RECIPE --revalidate"
    """The command that repeats this run's validation."""
    channel: str = "latest"
    rebuild: bool = False
    revalidate: bool = False
    scheduled: bool = False
    use_pools: bool = False
    """Steps run on other workers, so sources go through the store."""
    group: str | None = None
    """Shared by the runs of the variants that one command builds."""
    candidate: str | None = None
    """The name of the candidate of `tune` that this run measures. Such a run publishes nothing."""

    @property
    def checks_again(self) -> bool:
        """Whether the gate and the benchmark must run whatever the store holds."""
        return self.rebuild or self.revalidate


@dataclass(frozen=True)
class Context:
    """A plan, the store that it is built into, and the options of the run."""

    plan: Plan
    store: Store
    options: Options
    started_at: datetime
    previous_release: str | None = None
    """The id of the release that the channel held when the run began."""
    reaches_sources: bool = True
    """False on a GPU worker, which has only the store."""

    @property
    def label(self) -> str:
        """The run's name, for people."""
        recipe, candidate = self.plan.recipe.label, self.options.candidate
        return f"{recipe}, candidate {candidate}" if candidate else recipe

    @cached_property
    def registry(self) -> Registry:
        return Registry(self.store)

    @cached_property
    def toolchain(self) -> Toolchain:
        return load_toolchain(self.plan.toolchain)
