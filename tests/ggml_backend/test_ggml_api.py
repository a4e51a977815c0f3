"""Our packed buffer, and our place in ggml's registry, as a program sees them through ggml's API."""

import os
import subprocess
from pathlib import Path

import pytest

from parity.formats import by_name
from parity.jobs.bench.llama_client import link_flags
from parity.native.compile import host_compiler
from parity.reference.ggml_backend import pinned_source

PACKED_TYPES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4"]
PACKED_TYPES += ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"]
PACKED_TYPES += ["NVFP4", "Q1_0", "TQ1_0", "IQ1_M", "IQ2_XXS", "IQ3_S"]


@pytest.fixture(scope="module")
def check(builds, tmp_path_factory):
    """Runs one check of ggml_client.c, which must pass."""
    program, ggml = tmp_path_factory.mktemp("client") / "ggml_client", pinned_source() / "ggml"
    inputs = [Path(__file__).with_name("ggml_client.c"), *link_flags(builds["x64"])]
    subprocess.run([*host_compiler(), f"-I{ggml}/include", f"-I{ggml}/src", *inputs, "-o", program], check=True)

    def run(name, type_name, *libraries, **variables):
        command = [program, name, str(by_name(type_name).id), *libraries]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    return run


@pytest.mark.parametrize("name", ["ranges", "one_row"])
@pytest.mark.parametrize("type_name", PACKED_TYPES)
def test_a_part_of_a_packed_weight(check, backend, name, type_name):
    check(name, type_name, backend)
    check(name, type_name, backend, PARITY_KERNELS_ISA="scalar")


def test_any_op_reads_a_packed_weight_in_any_order_of_loading(check, builds, backend):
    cpu = builds["x64"].cpu
    for libraries in ((cpu, backend), (backend, cpu), (cpu, backend, cpu, backend)):
        check("any_op", "Q8_0", *libraries)


def test_the_reference_mode_gives_the_bits_of_llama_cpp(check, differing, backend):
    check("reference", "Q8_0", differing.cpu, backend)
