import os
import shutil
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import errors

from parity.errors import ParityError
from parity.inputs.gguf_writer import GgufOutput
from parity.inputs.model import open_model

VALUES = {"a": 1, "b": 2, "c": 3}


def write_shards(folder, values=VALUES, **options):
    folder.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(folder / "m.gguf", "llama", split_max_tensors=1, **options)
    writer.add_name("whole")
    for name, value in values.items():
        writer.add_tensor(name, np.array([value], np.int8))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(folder.iterdir())


def write_one(path, metadata=()):
    with GgufOutput(path, "llama") as output:
        output.add("a", np.array([1], np.int8))
        output.metadata.update(metadata)
    return path


def values_of(model):
    return {name: tensor.data.item() for name, tensor in model.tensors.items()}


@pytest.mark.parametrize(
    "name", ["sha256-0a1b2c", "é [x]*.GGUF", os.fsdecode(b"\xff"), "m-00001-of-00002.gguf", "n" * 255]
)
def test_any_file_name(tmp_path, name):
    assert values_of(open_model(str(write_one(tmp_path / name)))) == {"a": 1}


def test_a_merged_model_is_one_file(tmp_path):
    assert values_of(open_model(write_one(tmp_path / "m.gguf", {"split.count": 0}))) == {"a": 1}


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_shard_opens_the_whole_model(tmp_path, small_first_shard):
    shards = write_shards(tmp_path, small_first_shard=small_first_shard)
    assert len(shards) == 3 + small_first_shard
    for model in map(open_model, shards):
        assert (model.path, model.metadata["general.name"], values_of(model)) == (shards[0], "whole", VALUES)


def test_shards_that_are_links_to_blobs(tmp_path):
    for index, shard in enumerate(shards := write_shards(tmp_path / "snapshot")):
        shard.symlink_to(shard.rename(tmp_path / f"blob{index}"))
    assert values_of(open_model(shards[1])) == VALUES


def test_a_missing_shard_is_named(tmp_path):
    shards = write_shards(tmp_path)
    shards[1].unlink()
    with pytest.raises(ParityError, match=r"missing: .*m-00002-of-00003\.gguf"):
        open_model(shards[2])


@pytest.mark.parametrize("name", ["renamed.gguf", "m-00007-of-00009.gguf"])
def test_a_renamed_shard_is_not_taken_for_the_model(tmp_path, name):
    with pytest.raises(ParityError, match="one of 3 shards"):
        open_model(shutil.copy(write_shards(tmp_path)[0], tmp_path / name))


def test_a_shard_in_the_wrong_place(tmp_path):
    shards = write_shards(tmp_path)
    shutil.copy(shards[1], shards[2])
    with pytest.raises(ParityError, match="is not shard 3 of 3"):
        open_model(shards[0])


def test_shards_of_different_splits(tmp_path):
    shards = write_shards(tmp_path / "one")
    shutil.copy(write_shards(tmp_path / "two", {"c": 3, "b": 2, "a": 1})[2], shards[2])
    with pytest.raises(ParityError, match="repeats tensor 'a'"):
        open_model(shards[0])


def test_shards_that_lack_a_tensor(tmp_path):
    shards = write_shards(tmp_path)
    write_one(shards[0], {"split.no": 0, "split.count": 3, "split.tensors.count": 4})
    with pytest.raises(ParityError, match="declares 4 tensors, but the shards hold 3"):
        open_model(shards[0])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves tmp_path/ORG/REPO/REVISION in place of the Hub, and lists what was fetched."""
    fetched = []

    def download(repo, file, repo_type, revision):
        path = tmp_path / ("" if repo_type == "model" else repo_type) / repo / (revision or "main") / file
        if not path.exists():
            raise errors.EntryNotFoundError("404")
        fetched.append(file)
        return str(path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return fetched


@pytest.mark.parametrize("kind", [str, Path])
def test_hub_shards_in_a_folder(tmp_path, hub, kind):
    shards = write_shards(tmp_path / "org/repo/main/Q8_0")
    assert values_of(open_model(kind("hf://org/repo/Q8_0/m-00002-of-00003.gguf"))) == VALUES
    assert set(hub) == {f"Q8_0/{shard.name}" for shard in shards}


@pytest.mark.parametrize(
    ("address", "folder"),
    [
        ("org/repo@v1", "org/repo/v1"),
        ("models/org/repo", "org/repo/main"),
        ("org/repo@refs/pr/3", "org/repo/refs/pr/3"),
        ("org/repo@fix%2Frope", "org/repo/fix/rope"),
        ("datasets/org/repo@v1", "dataset/org/repo/v1"),
    ],
)
def test_hub_addresses(tmp_path, hub, address, folder):
    write_shards(tmp_path / folder, {"a": 7})
    assert values_of(open_model(f"hf://{address}/m.gguf")) == {"a": 7}


def test_a_shard_missing_from_the_hub_is_named(tmp_path, hub):
    write_shards(tmp_path / "org/repo/main")[2].unlink()
    with pytest.raises(ParityError, match=r"hf://org/repo/m-00003-of-00003\.gguf: .*no such file"):
        open_model("hf://org/repo/m-00001-of-00003.gguf")


@pytest.mark.parametrize("source", ["hf://", "hf://org/repo", "hf://org/repo/", "hf://org/repo/folder/"])
def test_hub_addresses_without_a_file(hub, source):
    with pytest.raises(ParityError, match="write hf://ORG/REPO/FILE"):
        open_model(source)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.GatedRepoError, "gated.*HF_TOKEN"),
        (errors.RepositoryNotFoundError, "no such repository"),
        (errors.RevisionNotFoundError, "no revision"),
        (errors.LocalEntryNotFoundError, "out of reach"),
        (ConnectionError, "its own words"),
    ],
)
def test_hub_failures(monkeypatch, kind, message):
    def download(*args, **options):
        error = kind.__new__(kind)  # the constructors differ between releases
        error.args = ("its own words",)
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(ParityError, match=message):
        open_model("hf://org/repo/m.gguf")
