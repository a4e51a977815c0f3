"""ggml gives an op's output the memory of an input, so these calls must give the bits that separate buffers give."""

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


@pytest.mark.parametrize("isa", isas())
def test_the_output_may_be_an_input(isa, tmp_path):
    build = our_build(isa)
    if not build.ran:
        pytest.skip(f"{isa}: {build.why_skipped}")
    compiler = host_compiler() if build.runtime.arch == HOST_ARCH else [build.runtime.compiler]
    source, program = Path(__file__).with_name("in_place.c"), tmp_path / "in_place"
    subprocess.run([*compiler, f"-I{KERNELS}", source, build.path, "-o", program], check=True)
    environment = {**os.environ, "LD_LIBRARY_PATH": build.path.parent}
    calls = subprocess.check_output([*build.runtime.emulator, program], env=environment, text=True).splitlines()
    assert {call for call in calls if call.endswith("differs")} == set()
    assert {call.split()[0] for call in calls} == allowed()
