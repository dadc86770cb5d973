"""What programs and deployments that were written against format 1 import and pass."""

import inspect
import pkgutil

import pytest

REQUIRED = inspect.Parameter.empty
IMPORTS = [
    "enginesmith:fetch",
    "enginesmith.errors:EnginesmithError",
    "enginesmith.errors:InputError",
    "enginesmith.errors:StageError",
    "enginesmith.lora.packed:read_packed",
    "enginesmith.model.tokens:load_tokens",
    "enginesmith.serving:available",
    "enginesmith.serving.server:serve",
    "enginesmith.toolchains.embedded.__main__:main",
    "enginesmith.toolchains.embedded.adapters:checked_arrays",
    "enginesmith.toolchains.embedded.runtime:EmbeddedRuntime",
    "enginesmith.toolchains.embedded.session:Completion",
    "enginesmith.toolchains.embedded.session:EngineSession",
    "enginesmith.toolchains.embedded.session:Generation",
    "enginesmith.toolchains.runtime:Bundle",
    "enginesmith.toolchains.runtime:Request",
]
# By entrypoint: the flow's name, and its parameters in order with their defaults.
FLOWS = {
    "enginesmith.flows.build.build_engine": (
        "build-engine",
        {
            "recipe": REQUIRED,
            "adapters": None,
            "toolchain_version": None,
            "channel": "latest",
            "rebuild": False,
            "revalidate": False,
            "store": None,
            "recipes": None,
            "use_pools": False,
        },
    ),
    "enginesmith.flows.nightly.rebuild_all": (
        "rebuild-all",
        {"recipes": None, "concurrency": 2, "notify": None, "store": None, "use_pools": False},
    ),
    "enginesmith.flows.steps.run_step": (
        "run-step",
        {"step": REQUIRED, "ticket": REQUIRED, "store": REQUIRED},
    ),
}


@pytest.mark.parametrize("name", IMPORTS)
def test_a_released_import_still_works(name):
    assert callable(pkgutil.resolve_name(name))


@pytest.mark.parametrize("entrypoint", FLOWS)
def test_a_flow_takes_its_released_parameters_and_needs_no_others(entrypoint):
    name, released = FLOWS[entrypoint]
    flow = pkgutil.resolve_name(entrypoint)
    found = [(p.name, p.default) for p in inspect.signature(flow.fn).parameters.values()]
    assert (flow.name, found[: len(released)]) == (name, list(released.items()))
    assert REQUIRED not in [default for _, default in found[len(released) :]]


def test_deployments_keep_their_names():
    from enginesmith.flows.deployments import deployments

    assert {str(each) for each in deployments(["a100"], "0 2 * * *", "UTC")} >= {
        "build-engine/default",
        "rebuild-all/nightly",
        "run-step/cpu",
        "run-step/a100",
    }
