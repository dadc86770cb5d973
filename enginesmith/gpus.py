"""NVIDIA's GPUs, and the many ways in which people and drivers write their names."""

import re
from dataclasses import dataclass, replace
from difflib import get_close_matches

from enginesmith.errors import InputError

GIB = 1 << 30


@dataclass(frozen=True)
class GpuKind:
    """A GPU that a recipe can build for."""

    name: str
    """The one spelling that keys and manifests hold."""
    sm: int
    """Its compute capability, times ten."""
    memory_gib: float
    """What the driver reports, which is often a little below `advertised_gb`."""
    advertised_gb: float


_KINDS = (
    GpuKind("V100-16GB", 70, 16, 16),
    GpuKind("V100-32GB", 70, 32, 32),
    GpuKind("T4", 75, 15, 16),
    GpuKind("QUADRO-RTX-6000", 75, 24, 24),
    GpuKind("QUADRO-RTX-8000", 75, 48, 48),
    GpuKind("GEFORCE-RTX-2080-TI", 75, 11, 11),
    GpuKind("A100-40GB", 80, 40, 40),
    GpuKind("A100-80GB", 80, 80, 80),
    GpuKind("A800-40GB", 80, 40, 40),
    GpuKind("A800-80GB", 80, 80, 80),
    GpuKind("A30", 80, 24, 24),
    GpuKind("A2", 86, 15, 16),
    GpuKind("A10", 86, 22.5, 24),
    GpuKind("A10G", 86, 22.5, 24),
    GpuKind("A16", 86, 15, 16),
    GpuKind("A40", 86, 45, 48),
    GpuKind("RTX-A2000", 86, 6, 6),
    GpuKind("RTX-A2000-12GB", 86, 12, 12),
    GpuKind("RTX-A4000", 86, 16, 16),
    GpuKind("RTX-A4500", 86, 20, 20),
    GpuKind("RTX-A5000", 86, 24, 24),
    GpuKind("RTX-A5500", 86, 24, 24),
    GpuKind("RTX-A6000", 86, 48, 48),
    GpuKind("GEFORCE-RTX-3060", 86, 12, 12),
    GpuKind("GEFORCE-RTX-3060-TI", 86, 8, 8),
    GpuKind("GEFORCE-RTX-3070", 86, 8, 8),
    GpuKind("GEFORCE-RTX-3070-TI", 86, 8, 8),
    GpuKind("GEFORCE-RTX-3080", 86, 10, 10),
    GpuKind("GEFORCE-RTX-3080-TI", 86, 12, 12),
    GpuKind("GEFORCE-RTX-3090", 86, 24, 24),
    GpuKind("GEFORCE-RTX-3090-TI", 86, 24, 24),
    GpuKind("L2", 89, 22.5, 24),
    GpuKind("L4", 89, 22.5, 24),
    GpuKind("L20", 89, 45, 48),
    GpuKind("L40", 89, 45, 48),
    GpuKind("L40S", 89, 45, 48),
    GpuKind("RTX-2000-ADA-GENERATION", 89, 16, 16),
    GpuKind("RTX-4000-ADA-GENERATION", 89, 20, 20),
    GpuKind("RTX-4500-ADA-GENERATION", 89, 24, 24),
    GpuKind("RTX-5000-ADA-GENERATION", 89, 32, 32),
    GpuKind("RTX-5880-ADA-GENERATION", 89, 48, 48),
    GpuKind("RTX-6000-ADA-GENERATION", 89, 48, 48),
    GpuKind("GEFORCE-RTX-4060", 89, 8, 8),
    GpuKind("GEFORCE-RTX-4060-TI", 89, 8, 8),
    GpuKind("GEFORCE-RTX-4060-TI-16GB", 89, 16, 16),
    GpuKind("GEFORCE-RTX-4070", 89, 12, 12),
    GpuKind("GEFORCE-RTX-4070-SUPER", 89, 12, 12),
    GpuKind("GEFORCE-RTX-4070-TI", 89, 12, 12),
    GpuKind("GEFORCE-RTX-4070-TI-SUPER", 89, 16, 16),
    GpuKind("GEFORCE-RTX-4080", 89, 16, 16),
    GpuKind("GEFORCE-RTX-4080-SUPER", 89, 16, 16),
    GpuKind("GEFORCE-RTX-4090", 89, 24, 24),
    GpuKind("GEFORCE-RTX-4090-D", 89, 24, 24),
    GpuKind("H100-80GB", 90, 79.6, 80),
    GpuKind("H100-NVL", 90, 93.6, 94),
    GpuKind("H800", 90, 79.6, 80),
    GpuKind("H20", 90, 95.6, 96),
    GpuKind("H20-3E", 90, 140.4, 141),
    GpuKind("H200", 90, 140.4, 141),
    GpuKind("GH200", 90, 95.6, 96),
    GpuKind("GH200-144GB", 90, 143.4, 144),
    GpuKind("B200", 100, 179, 180),
    GpuKind("GB200", 100, 185, 186),
    GpuKind("B300", 103, 268, 288),
    GpuKind("GB300", 103, 277, 288),
    GpuKind("GEFORCE-RTX-5060", 120, 8, 8),
    GpuKind("GEFORCE-RTX-5060-TI", 120, 8, 8),
    GpuKind("GEFORCE-RTX-5060-TI-16GB", 120, 16, 16),
    GpuKind("GEFORCE-RTX-5070", 120, 12, 12),
    GpuKind("GEFORCE-RTX-5070-TI", 120, 16, 16),
    GpuKind("GEFORCE-RTX-5080", 120, 16, 16),
    GpuKind("GEFORCE-RTX-5090", 120, 31.8, 32),
    GpuKind("RTX-PRO-4000", 120, 24, 24),
    GpuKind("RTX-PRO-5000", 120, 48, 48),
    GpuKind("RTX-PRO-6000", 120, 95.6, 96),
    GpuKind("GB10", 121, 119, 128),
)
GPUS = {kind.name: kind for kind in _KINDS}

# Brands, boards and editions, which do not tell one chip from another. A GH200's "480GB" is its
# CPU's memory.
_FILLER = re.compile(
    r"(?<![A-Z])(NVIDIA|GEFORCE|TESLA|RTX|GPU|TENSOR CORE|GENERATION|BLACKWELL|SERVER|WORKSTATION"
    r"|EDITION|MAX Q|MEGA|SXM\d?|PCIE|NVLINK|NVL|HBM\d?E?)|(?<=GH200) (120|480)GB"
)
_MEMORY = re.compile(r"(?<= )(\d{1,4}) ?GI?B?\b|(?<=\d )(\d\d)$")
_SLICE = re.compile(r"(?:MIG )?(\dG\.(\d{1,3})GB)\S*$")
_DESCRIPTION = re.compile(
    r"(?:SM ?(\d{2,3})|(?:SM|CC)? ?(\d\d?\.\d)) (\d{1,4}(?:\.\d{1,3})?) ?GI?B?"
)
_DESCRIBE_IT = "Describe any other as {compute_capability: 8.9, memory_gib: 24}."
# A GPU has the memory that describes it if its driver reports this share: ECC takes some.
_LEAST_MEMORY_SHARE = 0.9


def find_gpu(written: str) -> GpuKind:
    """The GPU that a name means, such as "NVIDIA A100-SXM4-80GB", "rtx4090" or "sm89-24GB"."""
    kinds = _meanings(written)
    if len(kinds) == 1:
        return kinds[0]
    if kinds:
        names = " or ".join(kind.name for kind in kinds)
        raise InputError(f"'{written}' could be the {names}. Name one of them.")
    model = _model(written)
    models = [_model(name) for name in GPUS]
    near = {model} & {*models} or {each for each in models if len(model) > 2 and model in each}
    near = near or {*get_close_matches(model, models, n=2, cutoff=0.7)}
    similar = " or ".join(name for name in GPUS if _model(name) in near)
    guess = f" Did you mean {similar}?" if similar else ""
    raise InputError(f"'{written}' is not a GPU that enginesmith knows.{guess} {_DESCRIBE_IT}")


def gpu_name(reported: str, memory_bytes: int) -> str:
    """The name that a recipe gives to the GPU of which the driver reports this."""
    text = _words(reported)
    if part := _SLICE.search(text):  # its memory is the slice's, so go by the name alone
        slices = _on_its_board(_meanings(text), text)
        return slices[0].name if slices else f"{_joined(text[: part.start()])}-MIG-{part[1]}"
    # A virtual GPU adds its profile to the name, as in "A10-24Q".
    words = [word for word in text.split() if not word.isdecimal() and "RTX" not in text]
    for model in (_model(reported), *words):
        if kinds := _on_its_board([k for k in _KINDS if _model(k.name) == model], text):
            return min(kinds, key=lambda kind: abs(kind.memory_gib * GIB - memory_bytes)).name
    return _joined(text)


def is_target(target: str, name: str, sm: int, memory_bytes: int) -> bool:
    """Whether a real GPU is the one that an engine's target names or describes."""
    if target == name:
        return True
    if described := _described(_words(target)):
        enough = memory_bytes >= described.memory_gib * GIB * _LEAST_MEMORY_SHARE
        return sm == described.sm and enough
    # Earlier releases hold the driver's own words for GPUs that the table did not have.
    return target not in GPUS and name in [kind.name for kind in _meanings(target)]


def _meanings(written: str) -> list[GpuKind]:
    text = _words(written)
    if described := _described(text):
        return [described]
    if part := _SLICE.search(text):
        size = int(part[2])
        return [
            replace(kind, name=f"{kind.name}-MIG-{part[1]}", memory_gib=round(size * 0.97, 1))
            for kind in _meanings(text[: part.start()])
        ]
    kinds = [kind for kind in _KINDS if _model(kind.name) == _model(text)]
    if memory := _MEMORY.search(_FILLER.sub(" ", text).strip()):
        size = int(memory[1] or memory[2])
        kinds = [kind for kind in kinds if kind.memory_gib - 1 < size <= kind.advertised_gb * 1.07]
    else:
        plain = [kind for kind in kinds if kind.name.replace("-", "").endswith(_model(text))]
        kinds = plain or kinds
    return _on_its_board(kinds, text) if re.search("NVL|SXM|PCIE", text) else kinds


def _on_its_board(kinds: list[GpuKind], text: str) -> list[GpuKind]:
    """Tells the H100 NVL, which is another GPU, from the H100 on an SXM or PCIe board."""
    is_nvl = bool(re.search(r"NVL\b", text))
    return [kind for kind in kinds if kind.name.count("NVL") == is_nvl] or kinds


def _described(text: str) -> GpuKind | None:
    if not (match := _DESCRIPTION.fullmatch(text)) or not (memory := float(match[3])):
        return None
    sm = int(match[1] or match[2].replace(".", ""))
    return GpuKind(f"SM{sm}-{memory:g}GB", sm, memory, memory)


def _words(written: str) -> str:
    return re.sub(r"[\s_,/()-]+", " ", written.upper()).strip()


def _model(written: str) -> str:
    """What is left of a name without its brand, board and memory: "A100", "4090", "6000ADA"."""
    return _MEMORY.sub("", _FILLER.sub(" ", _words(written)).strip()).replace(" ", "")


def _joined(text: str) -> str:
    return "-".join(word for word in text.split() if word != "NVIDIA")
