"""A dump's parts add cases to it, so that a new op does not rewrite the large file."""

import shutil
from dataclasses import replace

import pytest

from parity.errors import ParityError
from parity.fixtures_maker import dumps
from parity.ops import OPS
from parity.ops.base import Reference
from parity.reference.dump import EMBEDDED_DUMP, parts_folder, read_dump, write_dump
from parity.reference.llama import find_llama

ABS, SGN = (parts_folder(EMBEDDED_DUMP) / f"{name}.gguf" for name in ("abs", "sgn"))


@pytest.fixture
def small_dump(tmp_path):
    """One with only the cases of abs, and an empty folder for parts."""
    shutil.copy(ABS, path := tmp_path / "dump.gguf")
    parts_folder(path).mkdir()
    return path


def test_a_dump_has_the_cases_of_its_parts(small_dump):
    shutil.copy(SGN, parts_folder(small_dump))
    shutil.copy(ABS, parts_folder(small_dump))  # as after `parity dump --extend`, which writes one whole file
    assert read_dump(small_dump).outputs == read_dump(ABS).outputs | read_dump(SGN).outputs


@pytest.mark.parametrize("difference", ["model", "compiler", "libm", "inputs", "output"])
def test_a_part_that_does_not_belong_is_refused(small_dump, difference):
    part = read_dump(ABS)
    first, second, *_ = part.outputs
    x64 = part.fingerprints["x64"]
    if difference == "model":
        part.model_digest = "another"
    elif difference == "compiler":
        part.fingerprints["x64"] = replace(x64, compiler="another")
    elif difference == "libm":
        part.fingerprints["x64"] = replace(x64, libm=x64.libm | {"expf": "another"})
    elif difference == "inputs":
        part.digests[first] = part.digests[second]
    else:
        part.outputs[first][Reference("x64")] = part.outputs[second][Reference("x64")]
    write_dump(part, parts_folder(small_dump) / "part.gguf")
    with pytest.raises(ParityError, match=r"part\.gguf"):
        read_dump(small_dump)


def test_only_what_is_lacking_or_stale_is_recorded(pinned_llama, small_dump, monkeypatch):
    llama = find_llama(pinned_llama)
    if llama.builds["x64"].compiler != read_dump(ABS).fingerprints["x64"].compiler:
        pytest.skip("this llama.cpp has another compiler than the committed dump")
    llama = replace(llama, builds={"x64": llama.builds["x64"]})
    monkeypatch.setattr(dumps, "all_ops", lambda: [OPS["abs"](), OPS["sgn"]()])
    stale, committed, file = read_dump(SGN), read_dump(SGN), parts_folder(small_dump) / SGN.name
    changed, kept, *_ = stale.digests
    stale.digests[changed] = "of other inputs"
    write_dump(stale, file)

    assert dumps.add_parts(llama, small_dump) == [file]
    assert small_dump.read_bytes() == ABS.read_bytes()
    assert read_dump(file).outputs[changed] == {Reference("x64"): committed.outputs[changed][Reference("x64")]}
    assert read_dump(file).outputs[kept] == committed.outputs[kept]
    assert dumps.add_parts(llama, small_dump) == []
