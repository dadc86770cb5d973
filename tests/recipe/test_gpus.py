"""Naming a GPU in a recipe, and recognizing it in a machine."""

import sys
from types import SimpleNamespace

import pytest

from enginesmith.errors import InputError
from enginesmith.gpus import GIB, GPUS, find_gpu, gpu_name
from enginesmith.machine import Gpu, local_gpus
from enginesmith.toolchains.settings import ToolchainSettings

# What drivers report: the name and MiB, then the recipe's name for it.
DRIVERS = [
    ("NVIDIA A100-SXM4-80GB", 81920, "A100-80GB"),
    ("NVIDIA A100-PCIE-40GB", 40960, "A100-40GB"),
    ("NVIDIA A100 80GB PCIe", 81920, "A100-80GB"),
    ("NVIDIA A800-SXM4-80GB", 81920, "A800-80GB"),
    ("NVIDIA A10G", 23028, "A10G"),
    ("NVIDIA H100 80GB HBM3", 81559, "H100-80GB"),
    ("NVIDIA H100 PCIe", 81559, "H100-80GB"),
    ("NVIDIA H100 NVL", 95830, "H100-NVL"),
    ("NVIDIA H200 NVL", 143771, "H200"),
    ("NVIDIA H20", 97871, "H20"),
    ("NVIDIA H20-3e", 143771, "H20-3E"),
    ("NVIDIA H800 PCIe", 81559, "H800"),
    ("NVIDIA GH200 480GB", 97871, "GH200"),
    ("NVIDIA GH200 144G HBM3e", 146831, "GH200-144GB"),
    ("NVIDIA GB200", 189471, "GB200"),
    ("NVIDIA B300 SXM6", 275040, "B300"),
    ("Tesla T4", 15360, "T4"),
    ("NVIDIA GeForce RTX 4090", 24564, "GEFORCE-RTX-4090"),
    ("NVIDIA GeForce RTX 3060 Ti", 8192, "GEFORCE-RTX-3060-TI"),
    ("NVIDIA RTX A6000", 49140, "RTX-A6000"),
    ("NVIDIA RTX 6000 Ada Generation", 49140, "RTX-6000-ADA-GENERATION"),
    ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 97887, "RTX-PRO-6000"),
    ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", 40192, "A100-80GB-MIG-3G.40GB"),
    ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 9984, "H100-80GB-MIG-1G.10GB"),
]


@pytest.mark.parametrize(("reported", "mebibytes", "name"), DRIVERS)
def test_a_recipe_and_a_worker_agree_on_the_drivers_name(reported, mebibytes, name):
    kind = find_gpu(reported)
    assert gpu_name(reported, mebibytes << 20) == kind.name == name
    assert kind.memory_gib == pytest.approx(mebibytes / 1024, rel=0.02)
    assert find_gpu(name) == kind


def test_every_name_in_the_table_means_itself():
    assert [find_gpu(name.lower()).name for name in GPUS] == list(GPUS)


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("a100 80g", "A100-80GB"),
        ("A100_40", "A100-40GB"),
        ("A100 (80 GB)", "A100-80GB"),
        ("nvidia-h200-141gb", "H200"),
        ("H100 SXM", "H100-80GB"),
        ("H100-94GB", "H100-NVL"),
        ("A10 24GB", "A10"),
        ("rtx4090", "GEFORCE-RTX-4090"),
        ("3090Ti", "GEFORCE-RTX-3090-TI"),
        ("A6000", "RTX-A6000"),
        ("RTX 6000 Ada", "RTX-6000-ADA-GENERATION"),
        ("sm_89 24GB", "SM89-24GB"),
        ("8.9, 22.5 GiB", "SM89-22.5GB"),
        ({"compute_capability": "12.0", "memory_gib": 32}, "SM120-32GB"),
    ],
)
def test_a_gpu_is_found_as_people_write_it(written, name):
    assert find_gpu(ToolchainSettings(gpu=written).gpu).name == name


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("A100", "could be the A100-40GB or A100-80GB"),
        ("H100", "could be the H100-80GB or H100-NVL"),
        ("A100-60GB", r"Did you mean A100-40GB or A100-80GB\?"),
        ("RTX 6000", "RTX-6000-ADA-GENERATION or RTX-PRO-6000"),
        ("MI300X", "compute_capability"),
    ],
)
def test_an_unclear_name_lists_its_own_variants(written, message):
    with pytest.raises(InputError, match=message):
        find_gpu(written)


@pytest.mark.parametrize(
    ("reported", "name"),
    [
        ("NVIDIA A10-24Q", "A10"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "GEFORCE-RTX-4090-LAPTOP-GPU"),
    ],
)
def test_a_gpu_outside_the_table_keeps_the_name_that_it_had(reported, name):
    assert gpu_name(reported, 16 * GIB) == name


def test_a_description_matches_by_compute_capability_and_memory():
    l4 = Gpu("L4", "NVIDIA L4", 23034 << 20, 89, "")
    targets = ("L4", "SM89-24GB", "SM89-16GB", "SM89-48GB", "SM86-24GB", "L40")
    assert [target for target in targets if l4.matches(target)] == list(targets[:3])
    assert Gpu("T4", "Tesla T4", 15 * GIB, 75, "").matches("TESLA-T4")


def test_under_mig_the_slices_are_the_gpus(monkeypatch):
    """NVML refuses a container the whole GPU's memory, and has no handle for an empty place."""
    import pynvml

    def refuse(code):
        raise pynvml.NVMLError(code)

    whole = "NVIDIA A100-SXM4-80GB"
    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "570",
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: refuse(4) if index else whole,
        "nvmlDeviceGetName": lambda device: device,
        "nvmlDeviceGetCudaComputeCapability": lambda d: (8, 0) if d == whole else refuse(2),
        "nvmlDeviceGetMigMode": lambda device: [1, 1],
        "nvmlDeviceGetMaxMigDeviceCount": lambda device: 7,
        "nvmlDeviceGetMigDeviceHandleByIndex": lambda device, index: (
            f"{whole} MIG 3g.40gb" if index == 1 else refuse(6)
        ),
        "nvmlDeviceGetMemoryInfo": lambda device: (
            refuse(4) if device == whole else SimpleNamespace(total=40192 << 20)
        ),
    }
    monkeypatch.setitem(sys.modules, "pynvml", SimpleNamespace(**vars(pynvml) | answers))
    (gpu,) = local_gpus()
    assert (gpu.name, gpu.sm) == ("A100-80GB-MIG-3G.40GB", 80)
    assert not gpu.matches("A100-40GB")
