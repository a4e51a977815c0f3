import subprocess
import sys
import tracemalloc

import gguf
import numpy as np
import pytest

from parity.errors import ParityError
from parity.formats import FORMATS, by_name
from parity.inputs.gguf_reader import read_gguf
from parity.inputs.gguf_writer import GgufOutput

METADATA = {
    "text": "é<b>",
    "blank": "",
    "flag": False,
    "negative": -(2**40),
    "hash": 2**64 - 1,
    "tenth": 0.1,
    "none": [],
    "names": ["a", ""],
    "offsets": [1, 2**40],
    "numbers": [1, 0.1],
    "flags": [True, False],
    "shapes": [[1, 2], [3], []],
}
GRID = np.arange(24).reshape(2, 3, 4)
ARRAYS = {kind: GRID.astype(kind) for kind in ("f2", "f4", "f8", "i1", "i2", "i4", "i8", ">f4")} | {
    "strided": GRID.astype("f4").T[::2],
    "scalar": np.array(1.5, "f4"),
    "empty": np.zeros((0, 4), "f4"),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.gguf"


def write(path, arrays=ARRAYS, metadata=METADATA, format=None):
    with GgufOutput(path, "test") as output:
        for name, array in arrays.items():
            output.add(name, array, format)
        output.metadata.update(metadata)
    return path


def test_metadata_comes_back_unchanged(path):
    assert dict(read_gguf(write(path, {})).metadata) == {"general.architecture": "test", **METADATA}


def test_text_from_undecodable_arguments_keeps_its_bytes(path):
    assert read_gguf(write(path, {}, {"prompt": "a\udcff"})).metadata["prompt"] == "a\\xff"


def test_the_stock_reader_gets_the_arrays_back(path):
    tensors = gguf.GGUFReader(write(path)).tensors
    assert [tensor.name for tensor in tensors] == list(ARRAYS)
    for tensor, array in zip(tensors, ARRAYS.values(), strict=True):
        assert tensor.data.dtype == array.dtype.newbyteorder("<")
        assert np.array_equal(tensor.data, array)


def test_gguf_dump_reads_the_result(path):
    command = [sys.executable, "-m", "gguf.scripts.gguf_dump", write(path)]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert all(name in listing for name in [*ARRAYS, *METADATA])


@pytest.mark.parametrize("format", FORMATS.values(), ids=lambda format: format.name)
def test_blocks_of_every_format(path, format):
    blocks = np.random.default_rng(0).integers(0, 256, (3, 2 * format.block_bytes), np.uint8)
    tensors = read_gguf(write(path, {"a": blocks, "b": blocks[::-1]}, format=format)).tensors
    assert (tensors["b"].format, tensors["b"].shape) == (format, (3, 2 * format.block_size))
    assert np.array_equal(tensors["b"].data, blocks[::-1])


def test_same_content_same_bytes(tmp_path):
    backwards = dict(reversed(METADATA.items()))
    assert write(tmp_path / "a").read_bytes() == write(tmp_path / "b", metadata=backwards).read_bytes()


def test_many_tensors(path):
    tensors = read_gguf(write(path, {f"t{n}": np.array([n], "i4") for n in range(20_000)})).tensors
    assert [tensor.data.view("i4").item() for tensor in tensors.values()] == list(range(20_000))


def test_tensors_are_written_at_once_and_not_held(path):
    reused = np.zeros(2**20, "i1")
    tracemalloc.start()
    try:
        with GgufOutput(path, "test") as output:
            for n in range(16):
                reused[:] = n
                output.add(f"t{n}", reused)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * reused.nbytes
    assert [tensor.data[0, -1] for tensor in read_gguf(path).tensors.values()] == list(range(16))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda output: output.add("a", GRID), "already added"),
        (lambda output: output.add("b", GRID.astype("u4")), "no uint32"),
        (lambda output: output.add("b", np.zeros((1, 33), "u1"), by_name("Q8_0")), "whole Q8_0 blocks"),
        (lambda output: output.metadata.update(mixed=[1, "a"]), "no one type"),
        (lambda output: output.metadata.update({"general.alignment": 64}), "cannot be set"),
    ],
)
def test_a_failure_leaves_the_old_file_and_nothing_else(path, mistake, message):
    def attempt():
        with GgufOutput(path, "test") as output:
            output.add("a", GRID)
            mistake(output)

    path.write_bytes(b"old")
    with pytest.raises(ValueError, match=message):
        attempt()
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == {path: b"old"}


def test_a_missing_folder_is_reported_before_any_work(tmp_path):
    with pytest.raises(ParityError, match="No such file"), GgufOutput(tmp_path / "no" / "out.gguf", "test"):
        pytest.fail("the block ran")


@pytest.mark.parametrize("size", [40_000, 4000], ids=["while adding", "while finishing"])
def test_running_out_of_room(path, size):
    script = f"""
import pathlib, resource, numpy
from parity.inputs.gguf_writer import GgufOutput
resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
with GgufOutput(pathlib.Path("out.gguf"), "test") as output:
    output.add("a", numpy.zeros({size}, "i1"))
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=path.parent, capture_output=True, text=True)
    assert "ParityError: cannot write out.gguf: File too large" in run.stderr.splitlines()[-1]
    assert list(path.parent.iterdir()) == []
