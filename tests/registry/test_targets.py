import json

import pytest

import enginesmith
from enginesmith import machine
from enginesmith.errors import InputError
from enginesmith.machine import CPU_LEVELS, Gpu, Target
from enginesmith.registry import Registry
from enginesmith.registry.catalog import Catalog
from enginesmith.store import open_store
from tests.support.releases import A100, H100, publish

A100_NEWER = A100.model_copy(update={"version": "1.3.0"})
V1, V3, V4 = (Target(toolchain="torch", version="2.13.0", gpu=level) for level in CPU_LEVELS)
TWIN, TWIN_NEWER = (each.model_copy(update={"backend": "pytorch"}) for each in (A100, A100_NEWER))
ANY_AMPERE = A100.model_copy(update={"gpu": "SM80-40GB"})
TORCH_H200 = Target(toolchain="torch", version="2.13.0", gpu="H200")


@pytest.fixture
def fetch_on(folder_location, tmp_path, monkeypatch):
    """Publishes the targets, then fetches on a machine with an AVX2 CPU and what is given."""

    def fetch(targets, gpus=(), installed=None, **stated):
        for target in targets:
            publish(open_store(folder_location), target=target, environment={"tensorrt": "10.9.0"})
        monkeypatch.setattr(machine, "local_gpus", lambda: [Gpu(n, n, 0, 80, "") for n in gpus])
        monkeypatch.setattr(machine, "local_cpu_levels", lambda: [V1.gpu, V3.gpu])
        monkeypatch.setattr(machine, "installed_version", (installed or {}).get)
        fetched = enginesmith.fetch("llama", tmp_path / "dest", store=folder_location, **stated)
        return fetched.manifest.target

    return fetch


@pytest.mark.parametrize(
    ("targets", "here", "expected"),
    [
        ([A100], {}, A100),
        ([A100, H100], {"gpus": ["H100-80GB"]}, H100),
        ([A100, H100], {"gpus": ["H100-80GB"], "gpu": "a100-80gb"}, A100),
        ([A100, A100_NEWER], {"installed": {"tensorrt_llm": "1.2.1"}}, A100),
        (
            [A100, A100_NEWER],
            {"installed": {"tensorrt": "9"}, "toolchain_version": "1.3"},
            A100_NEWER,
        ),
        ([ANY_AMPERE, H100], {"gpu": "NVIDIA A800 80GB PCIe"}, ANY_AMPERE),
        ([ANY_AMPERE, A100], {"gpu": "A100-SXM4-80GB"}, A100),
        ([TWIN], {}, TWIN),
        ([A100, TWIN], {}, A100),
        ([A100, TWIN], {"backend": "pytorch"}, TWIN),
        ([A100, TWIN_NEWER], {"toolchain_version": "1.3"}, TWIN_NEWER),
        ([V1], {}, V1),
        ([V1, V3, V4], {}, V3),
        ([V1, V3], {"gpu": V4.gpu}, V3),
        ([V3, TORCH_H200], {}, V3),
        ([V3, TORCH_H200], {"gpus": ["H200"]}, TORCH_H200),
        ([V3], {"gpus": ["H200"]}, V3),
    ],
)
def test_the_best_target_that_loads_is_taken(fetch_on, targets, here, expected):
    assert fetch_on(targets, **here) == expected


@pytest.mark.parametrize(
    ("targets", "here", "message"),
    [
        ([A100], {"gpus": ["A10"]}, "built for A100-80GB, and this machine has A10"),
        ([A100], {"gpu": "A100-40GB"}, "built for A100-80GB, and you stated A100-40GB"),
        ([A100], {"installed": {"tensorrt_llm": "1.2.0"}}, "1.2.1, and this machine has 1.2.0"),
        ([A100], {"installed": {"tensorrt": "10.9.1"}}, "10.9.0, and this machine has 10.9.1"),
        ([TWIN], {"backend": "tensorrt"}, "it has no engine, and you stated the backend tensorrt"),
        ([A100], {"backend": "pytorch"}, "it has an engine, and you stated the backend pytorch"),
        ([A100], {"backend": "trt"}, "Use tensorrt or pytorch"),
        ([A100, TWIN_NEWER], {"gpus": ["A100-80GB"]}, "several targets"),
        ([V4], {}, "built for cpu-x86-64-v4, and this machine has cpu-x86-64-v3"),
        ([A100, H100], {}, "several targets.*A100-80GB.*H100-80GB"),
        ([A100, A100_NEWER], {"gpus": ["A100-80GB"]}, "several targets"),
    ],
)
def test_a_mismatch_shows_both_sides(fetch_on, tmp_path, targets, here, message):
    with pytest.raises(InputError, match=message):
        fetch_on(targets, **here)
    assert not list(tmp_path.glob("*dest*"))


def test_twins_stay_apart_in_a_catalog_that_the_first_version_rewrote(folder_location):
    store = open_store(folder_location)
    for target in (A100, TWIN):
        publish(store, target=target)
    catalog = Registry(store).catalog("llama")

    def known_to_it(fields):
        return {name: value for name, value in fields.items() if name != "backend"}

    rewritten = json.loads(catalog.encode(), object_hook=known_to_it)
    engine, twin = (pointer["target"] for pointer in rewritten["channels"]["latest"])
    assert (
        engine
        == A100.model_dump()
        == {"toolchain": "tensorrt_llm", "version": "1.2.1", "gpu": "A100-80GB"}
    )
    assert twin["gpu"] == "A100-80GB (pytorch backend)"
    assert Catalog.decode(json.dumps(rewritten).encode(), "rewritten") == catalog
    assert TWIN.model_dump() == engine | {"backend": "pytorch"}
