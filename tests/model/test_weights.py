import json
import os
import random
import re

import pytest
import torch

from enginesmith.errors import InputError
from enginesmith.model.arrays import as_bytes, read_rows
from enginesmith.model.weights import check_weight_files, read_tensors
from tests.support.edits import changed_copy, load_tensors, remove_weights

SHARD = "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
BOTH_FORMATS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


@pytest.fixture
def model(tmp_path):
    return changed_copy("models/llama-gqa", tmp_path / "a model")


def with_header(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(shape, begin, end):
    return {"dtype": "F16", "shape": shape, "data_offsets": [begin, end]}


def save_bin(state, path, zipped=True):
    torch.save(state, path, _use_new_zipfile_serialization=zipped)


def assert_reads_as(folder, expected):
    found = read_tensors(folder)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (f"torch.{found[name].dtype}", found[name].shape) == (
            str(tensor.dtype),
            tensor.shape,
        )
        raw = tensor.detach()[1:].flatten().contiguous().view(torch.uint8).numpy().tobytes()
        assert bytes(as_bytes(read_rows(found[name], 1))) == raw


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "git lfs pull"),
        (lambda data: b"", "empty"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:100], "truncated inside its header"),
        (lambda data: data + b"\0", "too long"),
        (lambda data: b"<!DOCTYPE html>Sign in", "over the limit of 16,777,216"),
        (lambda data: bytes(len(data)), "no safetensors header"),
        (lambda data: with_header([1]), "no safetensors header"),
        (lambda data: with_header(b"[" * 100_000), "no safetensors header"),
        (lambda data: with_header(b'{"a": 1, "a": 2}'), "a name twice"),
        (lambda data: with_header({"a": entry([3], 0, 4)}, b"1234"), "does not match its bytes"),
        (lambda data: with_header({"a": entry([-1, -2], 0, 4)}, b"1234"), "impossible shape"),
        (lambda data: with_header(dict.fromkeys("ab", entry([2], 0, 4)), b"1234"), "overlap"),
    ],
)
def test_a_damaged_file_is_named(model, damage, message):
    (model / SHARD).write_bytes(damage((model / SHARD).read_bytes()))
    with pytest.raises(InputError, match=f"{SHARD}.*{message}"):
        check_weight_files(model)


def test_a_missing_shard_is_named(model):
    (model / SHARD).unlink()
    with pytest.raises(InputError, match=f"{SHARD} is missing"):
        check_weight_files(model)


def test_shards_of_different_saves_are_refused(model):
    (model / SHARD).write_bytes((model / SHARD.replace("2-of", "1-of")).read_bytes())
    with pytest.raises(InputError, match="different saves"):
        check_weight_files(model)


@pytest.mark.parametrize("absolute", [False, True])
def test_an_index_cannot_point_outside_the_folder(model, absolute):
    moved = (model / SHARD).rename(model.parent / SHARD)
    listed = str(moved) if absolute else f"../{SHARD}"
    (model / INDEX).write_text((model / INDEX).read_text().replace(SHARD, listed))
    with pytest.raises(InputError, match="own folder"):
        check_weight_files(model)


@BOTH_FORMATS
def test_sharded_bin_files_read_like_safetensors(model, zipped):
    tensors = load_tensors(model)
    remove_weights(model)
    index = {name: f"part-{number % 3}.bin" for number, name in enumerate(tensors)}
    for shard in set(index.values()):
        save_bin({n: t for n, t in tensors.items() if index[n] == shard}, model / shard, zipped)
    (model / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": index}))
    assert_reads_as(model, tensors)


@BOTH_FORMATS
def test_views_and_parameters_in_a_bin_file_keep_their_values(tmp_path, zipped):
    base = torch.arange(60, dtype=torch.float16).reshape(6, 10)
    state = torch.nn.Linear(3, 4).state_dict()
    state.update(whole=base, rows=base[2:5], columns=base[:, 3:7], turned=base.T, one=base[:, 4])
    state["parameter"] = torch.nn.Parameter(torch.rand(3, 2, dtype=torch.float64))
    save_bin(state, tmp_path / "pytorch_model.bin", zipped)
    assert_reads_as(tmp_path, state)


@BOTH_FORMATS
def test_pickled_code_is_refused_and_not_run(tmp_path, zipped):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save_bin({"weight": MakesAFolder()}, tmp_path / "pytorch_model.bin", zipped)
    with pytest.raises(InputError, match=r"pytorch_model\.bin.*mkdir.*never run"):
        check_weight_files(tmp_path)
    assert not (tmp_path / "ran").exists()


@BOTH_FORMATS
def test_a_bin_file_cut_anywhere_is_refused(tmp_path, zipped):
    path = tmp_path / "pytorch_model.bin"
    save_bin({"a": torch.ones(8, 8), "b": torch.ones(8)}, path, zipped)
    data = path.read_bytes()
    for length in range(1, len(data), 7):
        path.write_bytes(data[:length])
        with pytest.raises(InputError, match=re.escape(str(path))):
            check_weight_files(tmp_path)


@BOTH_FORMATS
def test_a_bin_file_with_a_changed_byte_is_refused_or_stays_within_itself(tmp_path, zipped):
    path = tmp_path / "pytorch_model.bin"
    save_bin({"a": torch.ones(2, 2), "b": torch.ones(2)}, path, zipped)
    data, generator, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(400):
        changed = bytearray(data)
        changed[generator.randrange(len(data))] = generator.randrange(256)
        path.write_bytes(changed)
        try:
            tensors = read_tensors(tmp_path).values()
        except InputError:
            refused += 1
        else:
            assert all(tensor.offset + 4 * tensor.span <= len(data) for tensor in tensors)
    assert refused > 50
