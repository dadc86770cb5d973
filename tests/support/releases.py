"""Small releases published straight to a store, and ways to damage them."""

import random
import sys

from enginesmith.hashing import key_of
from enginesmith.machine import Target
from enginesmith.registry import Details, Registry
from enginesmith.registry.catalog import describe_target
from enginesmith.store import StageOutput

A100 = Target(toolchain="tensorrt_llm", version="1.2.1", gpu="A100-80GB")
H100 = Target(toolchain="tensorrt_llm", version="1.2.1", gpu="H100-80GB")


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def read_files(folder):
    from enginesmith.store.disk import files_under

    return {name: path.read_bytes() for name, path in files_under(folder).items()}


def maker(files, calls=None):
    """A `make` for `Store.produce`, which notes each of its runs in `calls`."""

    def make(folder):
        if calls is not None:
            calls.append(folder)
        write_files(folder, files)
        return StageOutput()

    return make


def publish(
    store,
    label="one",
    *,
    name="llama",
    target=A100,
    channel="latest",
    parts=None,
    order=(),
    group=None,
    **more,
):
    """A release of one shared engine and an adapter that holds `label`."""
    parts = {
        "engine": {"rank0.engine": b"engine", "config.json": b"{}"},
        "adapters/support": {"weights.npy": label.encode()},
        **(parts or {}),
    }
    registry = Registry(store)
    with store.pins():
        started = store.now()
        records = {}
        for folder, files in parts.items():
            key = key_of({file: data[:256].hex() for file, data in files.items()})
            kind = folder.partition("/")[0] or "report"
            records[folder], _ = store.produce(kind, key, maker(files), name=name)
        details = Details(target=target, **more)
        key = key_of(
            [
                label,
                describe_target(target, details.variant),
                {folder: r.key for folder, r in records.items()},
            ]
        )
        manifest = registry.publish(name, key, records, details)
        if channel:
            registry.advance(
                name,
                channel,
                manifest,
                started_at=started,
                scheduled=False,
                order=order,
                group=group,
            )
    return manifest


def publish_variants(store, variants, label="one", only=None):
    """One build's releases, by variant. Each variant is given as its target and its TP size."""
    shared = {"order": tuple(variants), "group": label}
    return {
        name: publish(store, label, target=target, variant=name, recipe={"tp_size": tp}, **shared)
        for name, (target, tp) in variants.items()
        if only in (None, name)
    }


def flip_a_byte(store, key):
    """Damage an object and keep its size, as an edit in place would."""
    data = bytearray(store.backend.read(key).data)
    data[len(data) // 2] ^= 1
    if path := store.backend.local_path(key):
        path.chmod(0o644)
        path.write_bytes(data)
    else:
        store.backend.write(key, bytes(data))


def python(script, *arguments):
    return [sys.executable, "-c", script, *map(str, arguments)]
