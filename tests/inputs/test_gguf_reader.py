import os
import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from parity.errors import ParityError
from parity.inputs import gguf_header
from parity.inputs.gguf_reader import read_gguf
from parity.locate import FIXTURES

UINT8, UINT32, STRING, ARRAY = 0, 4, 8, 9
F32, Q8_0, I8 = 0, 8, 24
BLOCKS = bytes(range(136))  # four Q8_0 blocks


def text(raw):
    return struct.pack("<Q", len(raw)) + raw


def key(name, kind, value):
    return text(name) + struct.pack("<I", kind) + value


def array(kind, count, items=b""):
    return struct.pack("<IQ", kind, count) + items


def entry(name, shape, type_id, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], type_id, offset)


def pad(raw, alignment=32):
    return raw + bytes(-len(raw) % alignment)


def layout(keys=(), entries=(), data=b"", version=3, alignment=32):
    """A file put together by hand, so that it can be anything."""
    head = b"GGUF" + struct.pack("<IQQ", version, len(entries), len(keys)) + b"".join([*keys, *entries])
    return pad(head, alignment) + pad(data, alignment) if data else head


def aligned_to(alignment):
    return key(b"general.alignment", UINT32, struct.pack("<I", alignment))


RICH = layout(
    [
        aligned_to(32),
        key(b"name", STRING, text(b"model")),
        key(b"tokens", ARRAY, array(STRING, 2, text(b"a") + text(b"\xff"))),
        key(b"nested", ARRAY, array(ARRAY, 2, array(UINT8, 2, b"\1\2") + array(STRING, 0))),
    ],
    [entry(b"w", (2, 64), Q8_0), entry(b"none", (0, 32), Q8_0, 160), entry(b"b", (8,), F32, 160)],
    pad(BLOCKS) + bytes(32),
)


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "model.gguf"
        path.unlink(missing_ok=True)  # an earlier result may still map it
        path.write_bytes(content)
        return read_gguf(path)

    return read


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.path


def test_reads_what_the_gguf_package_writes(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "stock.gguf", "llama")
    values = {"general.architecture": "llama"}
    scalars = {"UINT8": 255, "INT8": -128, "UINT16": 65535, "INT16": -3, "UINT32": 2**32 - 1, "INT32": -4}
    scalars |= {"UINT64": 2**64 - 1, "INT64": -(2**63), "FLOAT32": 0.5, "FLOAT64": 0.1}
    for kind, value in (scalars | {"BOOL": True, "STRING": "é\0"}).items():
        writer.add_key_value(kind, value, gguf.GGUFValueType[kind])
        writer.add_key_value(f"{kind}s", [value] * 3, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType[kind])
        values |= {kind: value, f"{kind}s": [value] * 3}
    weights = np.random.default_rng(0).standard_normal((3, 64), np.float32)
    blocks = gguf.quantize(weights, gguf.GGMLQuantizationType.Q5_0)
    writer.add_tensor("q", blocks, raw_dtype=gguf.GGMLQuantizationType.Q5_0)
    writer.add_tensor("f", weights)

    model = read_gguf(finish(writer))

    assert repr(dict(model.metadata)) == repr(values)  # repr tells Python values from NumPy's
    assert [(t.name, t.format.name, t.shape) for t in model.tensors.values()] == [
        ("q", "Q5_0", (3, 64)),
        ("f", "F32", (3, 64)),
    ]
    assert np.array_equal(model.tensors["q"].data, blocks)
    assert np.array_equal(model.tensors["f"].data.view(np.float32), weights)
    assert not model.tensors["q"].data.flags.writeable
    assert not model.tensors["q"].data.flags.owndata


def test_nested_empty_and_undecodable_values(read):
    assert dict(read(RICH).metadata) == {
        "general.alignment": 32,
        "name": "model",
        "tokens": ["a", "\\xff"],
        "nested": [[1, 2], []],
    }


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("alignment", [1, 8, 32, 64, 4096])
def test_versions_and_alignments(read, version, alignment):
    first = pad(b"abc", alignment)
    entries = [entry(b"w", (2, 64), Q8_0, len(first)), entry(b"a", (3,), I8)]
    tensors = read(layout([aligned_to(alignment)], entries, first + BLOCKS, version, alignment)).tensors
    assert [tensor.data.tobytes() for tensor in tensors.values()] == [BLOCKS, b"abc"]


@pytest.mark.parametrize(
    ("shape", "type_id", "rows", "k", "row_bytes"),
    [
        ((), F32, 1, 1, 4),
        ((128,), Q8_0, 1, 128, 136),
        ((2, 2, 32), Q8_0, 4, 32, 34),
        ((2, 1, 2, 32), Q8_0, 4, 32, 34),
        ((2, 1, 3, 1, 2), F32, 6, 2, 8),
        ((0,), F32, 1, 0, 0),
        ((0, 32), Q8_0, 0, 32, 34),
        ((3, 0), Q8_0, 3, 0, 0),
        pytest.param((2, 32), 9, 2, 32, 36, id="Q8_1"),
        pytest.param((2, 64), 42, 2, 64, 18, id="Q2_0"),
        pytest.param((2, 5), 43, 2, 5, 5, id="F8_E4M3"),
    ],
)
def test_shapes(read, shape, type_id, rows, k, row_bytes):
    data = BLOCKS[: rows * row_bytes]
    tensor = read(layout([], [entry(b"w", shape, type_id)], data)).tensors["w"]
    assert (tensor.shape, tensor.rows, tensor.k, tensor.elements) == (shape, rows, k, rows * k)
    assert (tensor.data.shape, tensor.data.tobytes()) == ((rows, row_bytes), data)


def test_no_tensors(read):
    model = read(layout())
    assert (dict(model.metadata), model.tensors, model.left_out) == ({}, {}, ())


def test_final_padding_is_optional(read):
    assert read(layout([], [entry(b"w", (128,), Q8_0)], BLOCKS)[:-24]).tensors["w"].data.tobytes() == BLOCKS


@pytest.mark.parametrize(
    ("type_id", "reason"),
    [(153, "153 is unknown"), (31, "(Q4_0_4_4) was removed"), (4, "a fork may use this id otherwise")],
)
def test_unreadable_types_are_left_out_by_name(read, type_id, reason):
    entries = [entry(b"odd", (7,), type_id), entry(b"w", (128,), Q8_0, 32)]
    model = read(layout([], entries, bytes(32) + BLOCKS))
    assert {name: tensor.data.tobytes() for name, tensor in model.tensors.items()} == {"w": BLOCKS}
    assert [(tensor.name, reason in tensor.reason) for tensor in model.left_out] == [("odd", True)]


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(
    ("type_id", "k", "row_bytes"),
    [(42, 256, 68), (42, 256, 100), (42, 96, 30), (39, 256, 66), (41, 256, 64)],
    ids=["34 for 128", "larger", "other block", "in MXFP4's place", "in Q1_0's place"],
)
def test_a_forks_type_under_one_of_the_pins_ids(read, type_id, k, row_bytes, is_last):
    theirs = bytes(64 * row_bytes)
    if is_last:
        entries, data = [entry(b"w", (128,), Q8_0), entry(b"fork", (64, k), type_id, 160)], pad(BLOCKS) + theirs
    else:
        entries, data = [entry(b"fork", (64, k), type_id), entry(b"w", (128,), Q8_0, len(theirs))], theirs + BLOCKS
    model = read(layout([], entries, data))
    assert {name: tensor.data.tobytes() for name, tensor in model.tensors.items()} == {"w": BLOCKS}
    assert [(it.name, "a fork may use this id otherwise" in it.reason) for it in model.left_out] == [("fork", True)]


@pytest.mark.parametrize(("tensors", "cut"), [(1, 100), (1, 4000), (2, 128), (2, 5000)])
def test_a_cut_in_a_recent_type_is_not_put_down_to_a_fork(read, tensors, cut):
    entries = [entry(b"w%d" % index, (64, 256), 42, 4608 * index) for index in range(tensors)]
    with pytest.raises(ParityError, match=f"truncated by {cut:,} bytes"):
        read(layout([], entries, bytes(4608 * tensors))[:-cut])


def test_offsets_past_4_gib_and_over_2_to_the_32_elements(tmp_path):
    rows, row_bytes = 2**20 + 32, 128 * 34
    path = tmp_path / "sparse.gguf"
    entries = [entry(b"big", (rows, 4096), Q8_0), entry(b"after", (128,), Q8_0, rows * row_bytes)]
    with path.open("wb") as file:
        file.write(pad(layout([], entries)))
        file.seek(rows * row_bytes - 3, os.SEEK_CUR)
        file.write(b"end" + BLOCKS)
    big, after = read_gguf(path).tensors.values()
    assert (big.elements, big.data[-1, -3:].tobytes()) == (2**32 + 2**17, b"end")
    assert after.data.tobytes() == BLOCKS
    path.unlink()


def test_a_vocabulary_takes_no_memory_until_it_is_read(tmp_path):
    path = tmp_path / "vocabulary.gguf"
    path.write_bytes(layout([key(b"tokens", ARRAY, array(STRING, 250_000, text(b"token") * 250_000))]))
    tracemalloc.start()
    try:
        metadata = read_gguf(path).metadata
        assert "tokens" in metadata
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 250_000
    assert metadata["tokens"] == ["token"] * 250_000


REFUSED = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "HTML page": b"\xef\xbb\xbf\n<!DOCTYPE html><title>Sign in</title>",
    "safetensors": text(b'{"w":{}}'),
    "PyTorch": b"PK\3\4rest",
    "compressed": b"\x1f\x8b\x08\0",
    "before GGUF": b"tjgg\3\0\0\0",
    "not a GGUF file": b"\x7fELF",
    "version 1,.*convert": layout(version=1),
    "version 4,.*newer": layout(version=4),
    "truncated by 20 bytes.*'b'": RICH[:-20],
    "truncated by 100 bytes.*'w'": RICH[:-100],
    "truncated.*the header needs at least 4 bytes": RICH[:20],
    "1,099,511,627,776 tensors": b"GGUF" + struct.pack("<IQQ", 3, 2**40, 0),
    "18,446,744,073,709,551,615 metadata keys": b"GGUF" + struct.pack("<IQQ", 3, 0, 2**64 - 1),
    "name of metadata key 0 needs": layout([b"\xff" * 16]),
    "name of tensor 0 is not UTF-8": layout([], [entry(b"\xff", (0,), F32)]),
    "65,536 bytes, and the limit": layout([key(b"k" * 2**16, UINT8, b"\0")]),
    "'long' needs at least": layout([key(b"long", STRING, b"\xff" * 8)]),
    "'inner' needs at least": layout([key(b"inner", ARRAY, array(STRING, 2, b"\xff" * 16))]),
    "'many', with 1,099,511,627,776 items": layout([key(b"many", ARRAY, array(STRING, 2**40))]),
    "'deep' has 9 levels": layout([key(b"deep", ARRAY, array(ARRAY, 1) * 2000 + array(UINT8, 0))]),
    "'odd' has the unknown value type 13": layout([key(b"odd", 13, b"\0")]),
    "key 'k' appears twice": layout([key(b"k", UINT8, b"\0")] * 2),
    "tensor 'w' appears twice": layout([], [entry(b"w", (0,), F32)] * 2),
    "alignment: must be a non-zero power of two": layout([aligned_to(0)]),
    "general.alignment": layout([key(b"general.alignment", STRING, text(b"32"))]),
    "'w' has 9 dimensions": layout([], [entry(b"w", (1,) * 9, F32)], bytes(4)),
    "'wraps' has the impossible shape": layout([], [entry(b"wraps", (2**32, 2**32), F32)]),
    "'hollow' has the impossible shape": layout([], [entry(b"hollow", (0, 2**63), F32)]),
    "'w' has rows of 33 values.*32": layout([], [entry(b"w", (33,), Q8_0)], BLOCKS),
    "'w' has offset 4, off the alignment": layout([], [entry(b"w", (1,), F32, 4)], BLOCKS),
    "truncated.*'far'": layout([], [entry(b"far", (1,), F32, 2**64 - 32)], BLOCKS),
    "truncated.*'fork'": layout([], [entry(b"fork", (1,), 153, 320)], BLOCKS),
    "'a' runs 2 bytes into tensor 'b'": layout([], [entry(b"a", (32,), Q8_0), entry(b"b", (32,), Q8_0, 32)], BLOCKS),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_cause(read, message):
    with pytest.raises(ParityError, match=r"model\.gguf.*" + message):
        read(REFUSED[message])


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"GGUF" + struct.pack("<IQQ", 3, gguf_header.MAX_ENTRIES + 1, 0), "1,048,577 tensors"),
        (layout([key(b"k", ARRAY, array(STRING, gguf_header.MAX_LIST_ITEMS))]), "'k' has 8,388,609 strings"),
    ],
    ids=["tensors", "strings"],
)
def test_limits_apply_to_counts_that_the_file_could_hold(tmp_path, start, message):
    path = tmp_path / "zeros.gguf"
    path.write_bytes(start)
    os.truncate(path, 2**27)
    with pytest.raises(ParityError, match=message + ".*the limit is"):
        read_gguf(path)


def test_big_endian(tmp_path):
    path = finish(gguf.GGUFWriter(tmp_path / "s390x.gguf", "llama", endianess=gguf.GGUFEndian.BIG))
    with pytest.raises(ParityError, match=r"big-endian.*gguf-convert-endian"):
        read_gguf(path)


@pytest.mark.parametrize(("name", "message"), [("gone", "No such file"), (".", "a folder"), ("fifo", "a pipe")])
def test_paths_that_are_not_files(tmp_path, name, message):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(ParityError, match=message):
        read_gguf(tmp_path / name)


def test_every_truncation_is_called_one(read):
    for size in range(1, len(RICH)):
        with pytest.raises(ParityError, match="truncated"):
            read(RICH[:size])


@pytest.mark.filterwarnings("error")
def test_mutations_give_a_usable_result_or_a_refusal(read):
    rng, rounds, accepted = random.Random(0), int(os.environ.get("PARITY_FUZZ_ROUNDS", 1500)), 0
    for _ in range(rounds):
        content = bytearray(RICH)
        for _ in range(rng.randint(1, 3)):
            patch = rng.choice([rng.randbytes(1), bytes([rng.randrange(44)]), b"\x80", b"\xff" * 8, bytes(8)])
            at = rng.randrange(len(RICH) - 192)
            content[at : at + len(patch)] = patch
        try:
            model = read(content[: rng.randrange(4 * len(content))])
        except ParityError:
            continue
        accepted += 1
        assert None not in model.metadata.values()
        for tensor in model.tensors.values():
            assert tensor.data.shape == (tensor.rows, tensor.format.row_bytes(tensor.k))
            assert tensor.data.tobytes() in content
    assert 0 < accepted < rounds


def test_it_runs_no_private_method_of_ggufs_reader(monkeypatch):
    """Those change between the package and the copy in llama.cpp's tree."""
    private = [
        name for name in vars(gguf.GGUFReader) if name.startswith("_") and callable(getattr(gguf.GGUFReader, name))
    ]
    assert "_get" in private
    for name in private:
        monkeypatch.delattr(gguf.GGUFReader, name)
    assert "token_embd.weight" in read_gguf(FIXTURES / "model.gguf").tensors
