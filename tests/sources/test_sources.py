import hashlib
import json
import os
import shutil

import pytest

from enginesmith.errors import InputError, StageError
from enginesmith.hashing import key_of
from enginesmith.pipeline.folders import source_folder
from enginesmith.sources import local_copy
from enginesmith.sources.files import SourceFiles
from enginesmith.sources.locations import Reference
from enginesmith.sources.source import config_digest
from enginesmith.sources.uploaded import upload
from enginesmith.store import open_store
from enginesmith.store.locations import split_url
from enginesmith.store.s3 import s3_client
from tests.support.models import FIXTURES


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(FIXTURES / "models" / "llama-gqa", tmp_path / "mon modèle")


def identify(location, read=True, kind="model", **pins):
    reference = Reference(kind, str(location), **pins)
    return SourceFiles.open(reference, open_store()).identify(read=read)


def test_the_key_is_the_content_not_the_place_or_the_way_it_was_saved(model, tmp_path):
    key = identify(model).key
    moved = shutil.copytree(model, tmp_path / "repo" / "v2")
    (moved / "README.md").write_text("notes")
    config = json.loads((moved / "config.json").read_text()) | {"_name_or_path": "elsewhere"}
    text = json.dumps(config, indent=4, sort_keys=True).replace("\n", "\r\n")
    (moved / "config.json").write_text(text, encoding="utf-8-sig", newline="")
    assert identify(tmp_path / "repo", subfolder="v2").key == key
    assert json.loads((local_copy(str(moved), "model") / "config.json").read_bytes()) == config


def test_an_edit_that_keeps_the_size_and_the_time_is_noticed(model):
    key = identify(model).key
    shard = next(model.glob("*.safetensors"))
    before, data = shard.stat(), shard.read_bytes()
    shard.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert identify(model).key != key


def test_a_folder_is_hashed_once(model, monkeypatch):
    key = identify(model).key
    monkeypatch.delattr(hashlib, "file_digest")
    assert identify(model).key == key


def test_an_edit_during_a_stage_fails_it(model):
    source = identify(model)
    with pytest.raises(StageError, match="changed during the run"):  # noqa: SIM117
        with source_folder(source, open_store()):
            next(model.glob("*.safetensors")).write_bytes(b"other weights")


def test_stray_files_are_left_out_and_licences_kept(model):
    for name in ("adapter_config.json", "pytorch_model.bin", "LICENSE.txt", "USE_POLICY.md"):
        (model / name).write_text("{}")
    with source_folder(identify(model), open_store()) as folder:
        names = {path.name for path in folder.iterdir()}
    assert names == {p.name for p in model.iterdir()} - {"adapter_config.json", "pytorch_model.bin"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "mon modèle/config.json is not valid JSON"),
        ("model.safetensors.index.json", None, "has no weights"),
        ("model-00002-of-00002.safetensors", None, "lists model-00002-of-00002.safetensors"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "../b"}}', "not in that folder"),
        ("model.safetensors.index.json", '{"weight_map": []}', "no valid weight_map"),
    ],
)
def test_a_broken_folder_is_refused(model, name, content, message):
    (model / name).unlink()
    if content:
        (model / name).write_text(content)
    with pytest.raises(InputError, match=message):
        identify(model)


def test_an_adapter_given_as_a_model_is_recognised():
    with pytest.raises(InputError, match="so it is an adapter"):
        identify(FIXTURES / "adapters" / "qv-only")


def test_weights_in_s3_are_hashed_once_for_every_worker(model, moto_location, monkeypatch, home):
    bucket, prefix = split_url(moto_location)
    for file in model.iterdir():
        s3_client().upload_file(str(file), bucket, f"{prefix}model/{file.name}")
    location = f"{moto_location}/model"
    monkeypatch.setenv("ENGINESMITH_STORE", f"{moto_location}/store")
    assert identify(location, read=False).provisional
    assert identify(location).key == identify(model).key

    shutil.rmtree(home)
    assert identify(location, read=False).key == identify(model).key
    with pytest.raises(InputError, match="There is nothing under"):
        identify(f"{moto_location}/absent")


def test_an_upload_outlives_its_folder_with_the_same_key(model):
    original = identify(model)
    files = {path.name: path.read_bytes() for path in model.glob("*.safetensors")}
    uploaded = upload(original.reference, open_store())
    shutil.rmtree(model)
    source = identify(uploaded.location, read=False)
    assert source.key == original.key
    with source_folder(source, open_store()) as folder:
        assert {name: (folder / name).read_bytes() for name in files} == files


def test_a_subfolders_own_licence_is_taken(model):
    (model / "LICENSE").write_text("Its own")
    for name in ("LICENSE", "NOTICE"):
        (model.parent / name).write_text("The repository's")
    paths = identify(model.parent, subfolder=model.name).paths
    assert (paths["LICENSE"], paths["NOTICE"]) == (f"{model.name}/LICENSE", "NOTICE")


@pytest.mark.parametrize("field", ["alpha_pattern", "rank_pattern"])
@pytest.mark.parametrize(
    ("patterns", "matters"),
    [
        ({"layers.0.self_attn.v_proj": 128, "v_proj": 16}, True),
        ({r"layers\.7\d\..*": 4, "(q|v)_proj": 2}, True),
        ({"layers.0.self_attn.v_proj": 16, "v_proj": 16, "q_proj": 4}, False),
        ({"1.mlp.up_proj": 4, "11.mlp.up_proj": 2}, False),
    ],
)
def test_the_order_of_patterns_is_in_the_key_where_it_decides(field, patterns, matters):
    unordered = key_of(json.dumps({field: patterns}, sort_keys=True))
    orders = (patterns, dict(reversed(patterns.items())))
    keys = {config_digest({field: order}) for order in orders}
    # A store of format 1 may hold either order's arrays under the unordered key.
    assert len(keys - {unordered}) == (2 if matters else 0)
