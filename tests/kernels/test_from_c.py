"""What no manifest describes, tested by small C programs on every build."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from parity.kernels import plain_header
from parity.locate import KERNELS
from parity.native.compile import host_compiler
from parity.native.targets import HOST_ARCH, isas
from parity.subjects.library import our_build


def allowed():
    names = re.findall(r"^void (\w+)\(", plain_header(), re.MULTILINE)
    return {*names[names.index("add_f32") : names.index("rope_multi_f32") + 1], "add_id_f32"}


def lines_of(name, isa, tmp_path):
    build = our_build(isa)
    if not build.ran:
        pytest.skip(f"{isa}: {build.why_skipped}")
    compiler = host_compiler() if build.runtime.arch == HOST_ARCH else [build.runtime.compiler]
    source, program = Path(__file__).with_name(f"{name}.c"), tmp_path / name
    subprocess.run([*compiler, f"-I{KERNELS}", source, build.path, "-o", program], check=True)
    environment = {**os.environ, "LD_LIBRARY_PATH": build.path.parent}
    return subprocess.check_output([*build.runtime.emulator, program], env=environment, text=True).splitlines()


@pytest.mark.parametrize("isa", isas())
def test_the_output_may_be_an_input(isa, tmp_path):
    """ggml gives an op's output the memory of an input."""
    calls = lines_of("in_place", isa, tmp_path)
    assert {call for call in calls if call.endswith("differs")} == set()
    assert {call.split()[0] for call in calls} == allowed()


@pytest.mark.parametrize("isa", isas())
def test_unpacking_undoes_packing(isa, tmp_path):
    names = re.findall(r"^void unpack_(\w+)\(", plain_header(), re.MULTILINE)
    assert sorted(lines_of("unpack", isa, tmp_path)) == sorted(f"{name} same" for name in names)


@pytest.mark.parametrize("isa", isas())
def test_attention_in_parts_and_with_strides(isa, tmp_path):
    assert lines_of("attention_parts", isa, tmp_path) == ["same"] * 8
