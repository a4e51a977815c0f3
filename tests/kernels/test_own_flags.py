"""Users compile the sources with flags of their own. The bits must stay, or the compiler must refuse."""

import re
import shutil
import subprocess

import pytest

import parity
from parity.locate import KERNELS
from parity.native.compile import host_compiler
from parity.native.targets import HOST_ARCH, host_features, isa_rows

ON_X86 = pytest.mark.skipif(HOST_ARCH != "x86_64", reason="needs an x86-64 CPU")


def sources(*folders):
    return [path for folder in ("common", "ref", "decoder", *folders) for path in (KERNELS / folder).glob("*.c")]


def disassembled(library):
    return subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", library], text=True)


def includes(*folders):
    return [f"-I{KERNELS / folder}" for folder in (".", *folders)]


@pytest.mark.parametrize(
    ("command", "folders"),
    [
        pytest.param("gcc -O2 -march=haswell", ("vector", "x86"), marks=ON_X86),
        ("gcc -O3 -march=native", ("scalar",)),  # plain loops, which it would vectorize
        pytest.param("clang -O3 -march=native", ("scalar",), marks=ON_X86),
        pytest.param("clang -O2 -march=haswell -ffp-contract=fast", ("scalar",), marks=ON_X86),
    ],
    ids=lambda it: it if isinstance(it, str) else it[0],
)
def test_the_bits_stay(command, folders, tmp_path):
    if not shutil.which(compiler := command.split()[0]):
        pytest.skip(f"needs {compiler}")
    if "haswell" in command and not {"avx2", "fma", "bmi2"} <= host_features():
        pytest.skip("this CPU is older than Haswell")
    library = tmp_path / "libmine.so"
    arguments = [*includes(*folders), *sources(*folders), "-shared", "-fPIC", "-lm", "-o", library]
    subprocess.run([*command.split(), *arguments], check=True)
    assert not re.findall(r"\t(?:vfn?m(?:add|sub)|fn?m(?:add|sub|l[as])).*", disassembled(library))
    report = parity.check(lib=library, select="nt_q5_0 or nt_q4_k or dequant_q5 or silu_f32 or rope_f32 or gelu_f32")
    parity.assert_ok(report)
    assert {result.verdict for result in report.results} == {"exact"}


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("-Ofast", "-ffast-math"),
        ("-ffinite-math-only", "-ffast-math"),
        pytest.param("-m32 -march=i386", "x87", marks=ON_X86),
    ],
)
def test_flags_that_cannot_be_undone_are_refused(flag, cause):
    command = [*host_compiler(), *flag.split(), "-fsyntax-only", "-xc", KERNELS / "common/exact.h"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode
    assert f"cannot be exact with {cause}" in done.stderr


def test_every_source_is_guarded():
    for folders in {isa.sources for isa in isa_rows().values() if isa.arch == HOST_ARCH}:
        command = [*host_compiler(), "-MM", *includes(*folders), *sources(*folders)]
        rules = subprocess.check_output(command, text=True).replace("\\\n", "").splitlines()
        assert len(rules) == len(sources(*folders))
        assert [rule.split(":")[0] for rule in rules if "common/exact.h" not in rule] == []
