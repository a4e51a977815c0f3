import os
import shlex
import subprocess
from pathlib import Path

import pytest

from parity.errors import ParityError
from parity.subjects.lineup import find_lineup, label_libraries

KEYS = 'type = "Q4_0", args = "x, out, k"'


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("targets") / "libmine.so"
    source = "int unpack_table[4];" + "".join(f"void {name}(void) {{}}" for name in ("unpack_a", "unpack_b", "title"))
    compiler = shlex.split(os.environ.get("CC") or "cc")
    subprocess.run([*compiler, "-shared", "-fPIC", "-xc", "-", "-o", path], input=source, text=True, check=True)
    return path


def kernels_of(library, lines, top=""):
    library.with_name("kernels.toml").write_text(f"{top}\n[dequantize]\n{lines}")
    return find_lineup(library.with_name("kernels.toml"), [library]).kernels


def test_labels():
    labelled = label_libraries(["build/avx2/libmine.so", "out/libmine.so.1", "fast=a=b.so", Path("a,b.so"), "all.so"])
    assert list(labelled) == ["avx2", "libmine", "fast", "a-b", "library"]
    assert labelled["fast"] == Path("a=b.so")
    with pytest.raises(ParityError, match="would both be called 'libmine'"):
        label_libraries(["a/libmine.so", "b/libmine.so"])


def test_a_glob_takes_the_functions_that_have_no_line(library):
    kernels = kernels_of(library, f'"unpack_*" = {{ {KEYS} }}\nunpack_b = {{ {KEYS.replace("Q4_0", "Q5_0")} }}')
    assert {it.call.symbol: it.op.format.name for it in kernels} == {"unpack_a": "Q4_0", "unpack_b": "Q5_0"}


def test_a_glob_that_is_used_twice(library):
    kernels = kernels_of(library, f'"unpack_?" = {{ {KEYS} }}\nagain = {{ symbol = "unpack_?", {KEYS} }}')
    assert [it.name for it in kernels] == ["unpack_a", "unpack_b", "again-unpack_a", "again-unpack_b"]


def test_names_that_no_build_exports_are_listed_at_once(library):
    lines = f'unpack_aa = {{ {KEYS} }}\n"dot_*" = {{ {KEYS} }}\nunpack_b = {{ {KEYS} }}'
    with pytest.raises(ParityError) as caught:
        kernels_of(library, lines, top='name = "titel"')
    assert str(caught.value).splitlines()[1:] == [
        "  titel. Did you mean 'title'?",
        "  unpack_aa. Did you mean 'unpack_a'?",
        "  dot_*. Choose from: title, unpack_a, unpack_b.",
    ]


def test_a_library_without_a_manifest_and_the_reverse(library, tmp_path):
    with pytest.raises(ParityError, match="`parity init` drafts one"):
        _ = find_lineup(None, [library]).kernels
    (tmp_path / "kernels.toml").write_text(f"[dequantize]\nunpack_a = {{ {KEYS} }}")
    with pytest.raises(ParityError, match="names no library"):
        find_lineup(tmp_path / "kernels.toml")
