import random
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

import parity
from parity.errors import ParityError
from parity.locate import FIXTURES
from parity.ops.base import Reference
from parity.reference.drift import diff_dumps
from parity.reference.dump import EMBEDDED_DUMP, Stored, read_dump, write_dump
from tests.cli import run_parity

# Recorded by `parity dump -k 'Q8_0 and (one-block or blocks-1)'` in format 1. Every later version must open it.
FORMAT_1 = Path(__file__).with_name("dump-format-1.gguf")
KEY = "matmul Q8_0/fixed/one-block"


def test_format_1_opens_whole():
    dump = read_dump(FORMAT_1)
    assert (len(dump.outputs), len(dump.fingerprints)) == (3, 10)
    assert (dump.fingerprints["x64"].short_commit, dump.fingerprints["neon"].ran) == ("f5e6915", "qemu")
    report = parity.check(dumps=FORMAT_1, isa="scalar", select="gemm_nt_q8_0_q8_0_ref and one-block")
    assert [(it.verdict, it.source, it.values) for it in report.results] == [("exact", "dump", 128)]


def test_writing_loses_nothing(tmp_path):
    write_dump(read_dump(FORMAT_1), tmp_path / "copy.gguf")
    assert replace(read_dump(tmp_path / "copy.gguf"), path=FORMAT_1) == read_dump(FORMAT_1)


def test_gguf_dump_reads_it():
    listing = subprocess.run([sys.executable, "-m", "gguf.scripts.gguf_dump", FORMAT_1], capture_output=True, text=True)
    assert "parity.format_version" in listing.stdout, listing.stderr


def test_fixtures_stay_small():
    assert sum(path.stat().st_size for path in FIXTURES.iterdir()) < 20e6


def test_a_changed_file_is_refused_or_reads_the_same(tmp_path):
    original, rng, whole = FORMAT_1.read_bytes(), random.Random(7), read_dump(FORMAT_1)
    for _ in range(300):
        data = bytearray(original)
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        (tmp_path / "fuzzed").write_bytes(data[: rng.choice([len(data), len(data), rng.randrange(len(data))])])
        with suppress(ParityError):
            assert replace(read_dump(tmp_path / "fuzzed"), path=FORMAT_1) == whole


def test_a_newer_format_asks_for_an_upgrade(tmp_path, monkeypatch):
    dump = read_dump(FORMAT_1)
    with monkeypatch.context() as patch:
        patch.setattr("parity.reference.dump.FORMAT_VERSION", 99)
        write_dump(dump, tmp_path / "new.gguf")
    with pytest.raises(ParityError, match=r"format 99.*Upgrade"):
        read_dump(tmp_path / "new.gguf")


def test_a_model_is_no_dump():
    with pytest.raises(ParityError, match="is not a dump"):
        read_dump(FIXTURES / "model.gguf")


def test_diff_of_dumps_that_share_little_names_what_it_left_out():
    run = run_parity("diff", FORMAT_1, EMBEDDED_DUMP)
    assert (run.status, run.json["changes"], run.json["ops_compared"]) == (2, [], 3)
    assert "matmul Q4_K" in run.json["only_in_b"]


def test_diff_finds_one_bit(tmp_path):
    dump = read_dump(FORMAT_1)
    stored = dump.outputs[KEY][Reference("neon")]
    dump.outputs[KEY][Reference("neon")] = Stored(bytes([stored.content[0] ^ 1]) + stored.content[1:], stored.size)
    write_dump(dump, tmp_path / "changed.gguf")
    run = run_parity("diff", FORMAT_1, tmp_path / "changed.gguf")
    (change,) = run.json["changes"]
    assert (run.status, change["op"], change["references"]) == (1, "matmul Q8_0", ["neon/vec_dot"])
    assert "1 of 128 values differ; number 0" in run.out


def test_diff_names_a_build_that_one_host_could_not_run():
    partial = read_dump(FORMAT_1)
    del partial.fingerprints["zen4"]
    assert diff_dumps(read_dump(FORMAT_1), partial).only_in_a == ("build zen4",)


def test_diff_refuses_other_inputs():
    other = read_dump(FORMAT_1)
    other.digests[KEY] = "0" * 32
    with pytest.raises(ParityError, match="other inputs"):
        diff_dumps(read_dump(FORMAT_1), other)
