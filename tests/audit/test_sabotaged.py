"""A real llama.cpp whose machine code is changed. Its own trace must convict it."""

import platform
import shutil
import struct

import pytest
from elftools.elf.elffile import ELFFile

from parity.locate import FIXTURES
from tests.backends.conftest import patch
from tests.cli import run_parity


def redirect(library, function, other, first=b""):
    """After the code `first`, the function jumps to the other one."""
    with library.open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym")
        start, end = (symbols.get_symbol_by_name(it)[0]["st_value"] for it in (function, other))
    patch(library, function.__eq__, first + b"\xe9" + struct.pack("<i", end - start - len(first) - 5))


def without_the_last_block(library):
    redirect(library, "ggml_vec_dot_q4_0_q8_0", "ggml_vec_dot_q4_0_q8_0_generic", b"\x83\xef\x20")  # sub edi, 32


def without_rope(library):
    redirect(library, "ggml_compute_forward_rope", "ggml_compute_forward_dup")


@pytest.fixture
def prefix(conda_llama, tmp_path):
    if platform.machine() != "x86_64":
        pytest.skip("needs x86-64")
    (tmp_path / "include").symlink_to(conda_llama / "include")
    (tmp_path / "lib").mkdir()
    for library in (conda_llama / "lib").glob("lib*.so*"):
        if library.name.partition(".")[0] in ("libllama", "libggml", "libggml-base", "libggml-cpu"):
            shutil.copy(library, tmp_path / "lib", follow_symlinks=False)
        else:
            (tmp_path / "lib" / library.name).symlink_to(library)
    return tmp_path


@pytest.mark.parametrize(
    ("sabotage", "label", "op", "words"),
    [
        (without_the_last_block, "ffn_gate-0", "MUL_MAT", "the last 32"),
        (without_rope, "Qcur-0#2", "ROPE", "does nothing"),
    ],
)
def test_audit_and_replay_convict_it(prefix, sabotage, label, op, words):
    sabotage(prefix / "lib" / "libggml-cpu.so")
    trace, options = prefix / "trace.gguf", ("--tokens", "5,60,700", "--steps", "0", "--layers", "0")
    assert run_parity("trace", FIXTURES / "model.gguf", "--llama", prefix, *options, "-o", trace).status == 0
    audit = run_parity("audit", trace)
    first = audit.json["first_wrong"]
    assert (audit.status, first["label"], first["op"]) == (1, label, op)
    assert words in first["cause"]["detail"]
    replay = run_parity("replay", trace, "--isa", "scalar", "--accept", "rounding")
    assert (replay.status, label in replay.out) == (1, True)
