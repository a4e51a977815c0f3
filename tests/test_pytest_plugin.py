import socket
import subprocess
import sys

import pytest

from parity.native.compile import kernel_library
from parity.native.targets import HOST_ARCH

MANIFEST = """
[builds]
scalar = "libmine.so"
unbuilt = "not-built.so"
[dequantize]
dequant_q4_0 = { type = "Q4_0", args = "x, out, k" }
dequant_iq4_nl = { type = "%s", args = "x, out, k" }
"""
SUITE = """
import parity, pytest

@pytest.mark.parity(%s)
def test_kernels(parity_report):
    parity.assert_ok(parity_report)
"""


@pytest.fixture
def project(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:hypothesispytest -p no:anyio")  # they only slow each start

    def write(options='kernels="mine.toml", select="blocks"', second_type="IQ4_NL"):
        folder = pytester.mkdir("tests")
        (folder / "libmine.so").write_bytes(kernel_library("scalar").read_bytes())
        (folder / "mine.toml").write_text(MANIFEST % second_type)
        (folder / "test_mine.py").write_text(SUITE % options)

    return write


def test_a_users_suite_under_xdist(pytester, project):
    project(second_type="Q4_0")
    run = pytester.runpytest_subprocess("-n", "2")
    run.assert_outcomes(passed=1, failed=1, errors=2)
    run.stdout.fnmatch_lines(
        ["*not-built.so*", "*wrong  dequant_iq4_nl  scalar*", "*again*", "parity: scalar (native)"]
    )


def test_a_library_that_no_worker_has_fails_the_run(pytester, project):
    project()
    run = pytester.runpytest_subprocess("--parity-native")
    run.assert_outcomes(passed=2, skipped=2)
    assert run.ret == 1


@pytest.mark.parametrize("options", ['"mine.toml"', 'kernels="mine.toml", select="blocks or blokcs"'])
def test_a_marker_that_would_check_something_else_is_an_error(pytester, project, options):
    project(options)
    pytester.runpytest_subprocess().assert_outcomes(errors=1)


def test_a_run_that_skips_every_build_fails(pytester, project):
    foreign = "neon" if HOST_ARCH == "x86_64" else "avx2"
    project(f'isa="{foreign}", select="dequant_q4_0_ref and blocks"')
    run = pytester.runpytest_subprocess("--parity-native")
    run.assert_outcomes(skipped=1)
    assert run.ret == 1


def test_a_backend_in_the_marker_is_what_is_checked(pytester, project, conda_llama):
    project(f'backend="BLAS", llama="{conda_llama}", select="matmul and q8_0"')
    run = pytester.runpytest_subprocess()
    run.assert_outcomes(failed=1)
    run.stdout.fnmatch_lines(["*approximate  matmul Q8_0  BLAS*"])


def test_a_misspelt_option_is_one_line(pytester, project):
    project('kernel="mine.toml"')
    run = pytester.runpytest_subprocess()
    run.assert_outcomes(errors=1)
    run.stdout.fnmatch_lines(["parity: Unknown option 'kernel'. Did you mean 'kernels'?"])


def test_native_only_leaves_emulation_to_other_workers(pytester, project):
    foreign = "neon" if HOST_ARCH == "x86_64" else "avx2"
    project(f'isa="scalar,{foreign}", select="dequant_q4_0_ref and blocks", require="{foreign}"')
    run = pytester.runpytest_subprocess("--parity-native")
    run.assert_outcomes(passed=1, skipped=1)
    assert run.ret == 1


@pytest.mark.parametrize(("required", "status"), [("scalar", 0), ("scalar,unbuilt", 1)])
def test_a_remote_worker(pytester, project, required, status):
    project('kernels="mine.toml", select="blocks", isa="scalar"')
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-u", "-m", "execnet.script.socketserver", address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any("Accept loop" in line for line in server.stdout)
            run = pytester.runpytest_subprocess(
                *("--dist", "each", "--tx", f"socket={address}//chdir={pytester.path}", "--tx", "popen"),
                *("--parity-native", "--parity-require", required),
                timeout=300,
            )
        finally:
            server.kill()
    run.assert_outcomes(passed=4)
    assert run.ret == status
    assert ("no worker ran: unbuilt" in run.stdout.str()) == bool(status)


def test_a_project_that_does_not_use_parity_runs_on_a_pytest_without_its_newer_names(pytester):
    """pytest loads the plugin wherever parity is installed. TerminalReporter became public only in 8.4."""
    script = "import pytest, sys; vars(pytest).pop('TerminalReporter', None); sys.exit(pytest.main())"
    pytester.makepyfile("import sys\ndef test_other(): assert 'parity.pytest_plugin' in sys.modules")
    pytester.run(sys.executable, "-c", script).assert_outcomes(passed=1)
