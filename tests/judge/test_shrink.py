"""A failure is cut to its smallest input, and the saved C file shows the fault until it is mended."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import parity
from parity.formats import by_name
from parity.native.targets import HOST_ARCH

SOURCE = Path(__file__).with_name("shrinkable.c")
MANIFEST = """
init = ["get_ready(7)"]
[matmul]
skips_one = { w = "Q8_0", x = "Q8_0", args = "w, x, k", returns = "f64" }
stops_at_8192 = { w = "Q8_0", x = "Q8_0", args = "k, out, w, x" }
third_token = { w = "Q8_0", x = "Q8_0", args = "w, x, out, tokens, k" }
ignores_stride = { w = "Q8_0", x = "Q8_0", args = "w, w_stride_blocks, x, out, rows, k" }
takes_floats = { w = "Q8_0", x = "F32", args = "w, x, k" }
reads_past = { w = "Q8_0", x = "Q8_0", args = "w, x, k" }
writes_before = { w = "Q8_0", x = "Q8_0", args = "w, x, out, k" }
exits = { w = "Q8_0", x = "Q8_0", args = "w, x, k" }
rounds_up = { w = "Q8_0", x = "Q8_0", args = "w, x, k" }
caches_x = { w = "Q8_0", x = "Q8_0", args = "w, x, k" }
keeps_its_sum = { w = "Q8_0", x = "Q8_0", args = "w, x, k" }
"../odd */ \\" ??/ name" = { symbol = "skips_one", w = "Q8_0", x = "Q8_0", args = "w, x, k", returns = "f64" }
[matmul.fifth_row]
w = "Q8_0"
x = "Q8_0"
args = "w, x, bias, out, rows, k"
pack = "pack(w, packed, rows, k)"
packed_size = "packed_size(rows, k)"
[dequantize]
flushes = { type = "Q4_0", args = "x, out, k" }
[quantize]
truncates = { type = "Q8_0", args = "x, out, k" }
loses_the_sign = { type = "Q4_0", args = "x, out, k" }
[add]
adds_in_eights = { args = "x, y, out, k" }
[rms_norm]
norms_by_sum = { args = "x, k, eps" }
"""
SMALLEST = {
    "skips_one": r"1 token, 1 row, K = 32; x\[21\] = \S+, the rest 0: got 0x[08]0000000 ",
    "stops_at_8192": r"1 token, 1 row, K = 8,224; ",
    "third_token": r"3 tokens, 1 row, K = 32: token 2, row 0 got",
    "ignores_stride": r"1 token, 2 rows, K = 32; ",
    "takes_floats": r"1 token, 1 row, K = 64; x\[4[01]\] = \S+, the rest 0",
    "reads_past": r"1 token, 1 row, K = 96: ended with SIGSEGV",
    "writes_before": r"1 token, 1 row, K = 32: wrote 4 bytes before the start of out",
    "exits": r"1 token, 1 row, K = 32: called exit\(0\)",
    "rounds_up": r"1 token, 1 row, K = 32: left the floating-point mode changed",
    '../odd */ " ??/ name': r"1 token, 1 row, K = 32; x\[21\]",
    "caches_x": r"1 token, 1 row, K = 32.*, after a call on zeros and one on these values: got 0x[08]0000000 ",
    "keeps_its_sum": r"1 token, 1 row, K = 32.*, after a call on zeros",
    "fifth_row": r"1 token, 5 rows, K = 32, with bias; ",
    "flushes": r"1 row, K = 32: row 0, element \d+ got",
    "truncates": r"1 row, K = 32; x\[\d+\] = ",
    "loses_the_sign": r"1 row, K = 32: row 0, block 0, d got",
    "adds_in_eights": r"1 row, K = 1; x = \S+; y = \S+: got",
    "norms_by_sum": r"1 row, K = 2; x = \S+, \S+: ",
}


def compile_library(path, *flags, compiler="gcc"):
    subprocess.run(
        [compiler, "-O1", "-ffp-contract=off", "-shared", "-fPIC", *flags, SOURCE, "-o", path, "-lm"], check=True
    )
    return path


def build_as_its_comment_says(source):
    build, run = re.search(r"^ \* +(.*) && (.*)$", source.read_text(), re.MULTILINE).groups()
    subprocess.run(f"{build} -std=c11 -Wall -Wextra -Werror", shell=True, cwd=source.parent, check=True)
    return lambda *library: subprocess.run([*run.split(), *library], cwd=source.parent, capture_output=True, text=True)


def test_each_fault_is_shrunk_and_shown_by_its_c_file(tmp_path):
    (tmp_path / "mine.toml").write_text(MANIFEST)
    faulty, mended = compile_library(tmp_path / 'lib "a".so'), compile_library(tmp_path / "mended.so", "-DMENDED")
    report = parity.check(kernels=tmp_path / "mine.toml", lib=faulty, reproducers=tmp_path / "saved", select="not blk")
    assert {result.kernel for result in report.results} == set(SMALLEST)
    for result in report.results:
        assert re.match(SMALLEST[result.kernel], result.smallest), (result.kernel, result.smallest)
        assert Path(result.reproducer).parent == tmp_path / "saved"
        run = build_as_its_comment_says(Path(result.reproducer))
        shown = run()
        assert shown.returncode == (-11 if result.kernel == "reads_past" else 1), (result.kernel, shown.stdout)
        assert "FAIL: " in shown.stdout or result.kernel == "reads_past"
        assert run(mended).returncode == 0, (result.kernel, run(mended).stdout)


@pytest.mark.skipif(
    HOST_ARCH == "aarch64" or not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")),
    reason="needs aarch64-linux-gnu-gcc and qemu-aarch64 on another architecture",
)
def test_a_reproducer_for_another_architecture_runs_under_qemu(tmp_path):
    (tmp_path / "mine.toml").write_text(MANIFEST)
    library = compile_library(tmp_path / "arm.so", compiler="aarch64-linux-gnu-gcc")
    options = {"kernels": tmp_path / "mine.toml", "lib": library, "reproducers": tmp_path}
    (result,) = parity.check(**options, select="third_token and one-block").results
    shown = build_as_its_comment_says(Path(result.reproducer))()
    assert (shown.returncode, "FAIL: token 2, row 0" in shown.stdout) == (1, True)


def test_a_python_function_is_shrunk_too():
    def flips_one(x):
        values = by_name("Q4_K").dequantize(x)
        return np.where(np.arange(values.shape[1]) % 256 == 200, -values, values)

    (result,) = parity.check_function(flips_one, dequantize="Q4_K", select="real").results
    assert result.smallest.startswith("1 row, K = 256: row 0, element 200 got")
    assert result.reproducer is None
