"""Real faults for the embedded toolchain. The drills, the tests and the benchmarks inject them.

Each context manager holds while a runtime runs in this process, for example:

    runtime = Faulty(load_runtime("cpp", toolchain.target), sliced_as_0_16)
"""

import json
import shutil
import zipfile
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np

from enginesmith.engine.runtime import Bundle, Runtime
from enginesmith.lora.modules import BY_ID, BY_NAME
from enginesmith.lora.packed import read_packed
from enginesmith.toolchains.embedded import adapters, runtime
from enginesmith.toolchains.embedded.runtime import EmbeddedRuntime
from enginesmith.toolchains.embedded.session import EngineSession

ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_dense")
DOWN = ("mlp_4h_to_h",)

_split = adapters.split_for_rank
_generate = EngineSession.generate


class Faulty(Runtime):
    """A runtime that has a fault while it runs, and at no other time."""

    def __init__(self, healthy, fault):
        self.name, self.executes_engine = healthy.name, healthy.executes_engine
        self._runtime, self._fault = healthy, fault

    def run(self, *arguments):
        with self._fault():
            return self._runtime.run(*arguments)


def sliced_as_0_16(modules=ATTENTION + DOWN):
    """What loraModule.cpp and loraCache.cpp do in TensorRT-LLM 0.16, rank by rank."""

    def split(weights, config, shape, rank):
        tp, position = shape.tp_size, rank % shape.tp_size
        stage_rows = config[:, 1] // shape.rank_layers == rank // tp
        right = _split(weights, config, shape, rank)
        pieces = []
        for row, (id_, _, r), piece in zip(
            weights[stage_rows], config[stage_rows], right, strict=True
        ):
            name, hidden = BY_ID[id_].name, shape.hidden_size
            if name in modules:
                inputs = shape.intermediate_size // tp if name in DOWN else hidden
                a = row[: r * inputs].reshape(r, inputs)
                b = row[r * inputs : r * (inputs + hidden)].reshape(hidden, r)
                if BY_ID[id_].splits_input:
                    a = a[:, position * (inputs // tp) : (position + 1) * (inputs // tp)]
                else:
                    b = np.vsplit(b, tp)[position]
                # The kernel gets two pointers into the page, and reads the true sizes from each.
                page = np.concatenate([a.ravel(), b.ravel(), np.zeros_like(row)])
                piece = replace(
                    piece,
                    a=page[: piece.a.size].reshape(piece.a.shape),
                    b=page[a.size : a.size + piece.b.size].reshape(piece.b.shape),
                )
            pieces.append(piece)
        return pieces

    return mock.patch.object(adapters, "split_for_rank", split)


def rank_0_slice_everywhere():
    def split(weights, config, shape, rank):
        return _split(weights, config, shape, rank - rank % shape.tp_size)

    return mock.patch.object(adapters, "split_for_rank", split)


def adapter_scaled(factor, *, module=None, layer=None):
    """In every piece, or only in one PEFT module or one layer. A factor of 0 loses it."""

    def scaled(piece):
        in_module = module in (None, BY_NAME[piece.module].peft_name)
        chosen = in_module and layer in (None, piece.layer)
        return replace(piece, b=piece.b * np.float32(factor)) if chosen else piece

    def split(*arguments):
        return list(map(scaled, _split(*arguments)))

    return mock.patch.object(adapters, "split_for_rank", split)


def weights_never_sent():
    return mock.patch.object(EngineSession, "load_adapter")


def other_weights_sent(name):
    """Every task id gets the arrays of the bundle's adapter `name`."""
    return mock.patch.object(runtime, "read_packed", lambda path: read_packed(path.with_name(name)))


def text_read_as_bytes():
    """Tokenize each request's text with a byte tokenizer, and report the ids as used."""
    run = EmbeddedRuntime.run

    def read(request):
        return request.model_copy(update={"prompt_ids": tuple(request.text.encode())})

    def run_text(self, bundle, batches, *arguments):
        return run(self, bundle, [list(map(read, batch)) for batch in batches], *arguments)

    return mock.patch.object(EmbeddedRuntime, "run", run_text)


def requests_changed(**changes):
    """Change fields of every generation behind the runtime's back, each by a function."""

    def changed(generation):
        fields = {name: change(getattr(generation, name)) for name, change in changes.items()}
        return replace(generation, **fields)

    def generate(session, generations):
        return _generate(session, list(map(changed, generations)))

    return mock.patch.object(EngineSession, "generate", generate)


def one_adapter_per_batch():
    """Every request of a batch gets the adapter of the first that has one."""

    def generate(session, generations):
        task_id = next((each.task_id for each in generations if each.task_id is not None), None)
        return _generate(session, [replace(each, task_id=task_id) for each in generations])

    return mock.patch.object(EngineSession, "generate", generate)


def copy_bundle(bundle, root):
    shutil.copytree(bundle.root, root)
    return Bundle(root)


@contextmanager
def edited_config(folder):
    """Yields an engine's or a checkpoint's config.json, and saves it."""
    config = json.loads((folder / "config.json").read_text())
    yield config
    (folder / "config.json").write_text(json.dumps(config))


@contextmanager
def edited_weights(folder, rank=0):
    """Yields one rank's tensors by name, and saves them."""
    from safetensors.torch import load, save_file

    path = folder / f"rank{rank}.safetensors"
    tensors = load(path.read_bytes())
    yield tensors
    path.unlink()  # it may be a link to another engine's
    save_file(tensors, path)


def link_against_another_library(engine_dir):
    """Make the compiled code need a function that the torch installed here does not export."""
    for package in engine_dir.glob("*.pt2"):
        with zipfile.ZipFile(package) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        package.unlink()  # it may be a link to another engine's
        with zipfile.ZipFile(package, "w") as archive:
            for name, data in members.items():
                if name.endswith(".so"):
                    data = data.replace(b"aoti_torch_get_data_ptr\0", b"aoti_torch_get_data_pv2\0")
                archive.writestr(name, data)
