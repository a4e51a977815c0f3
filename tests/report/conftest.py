import sys

import pytest

from parity.cli import main
from parity.jobs.replay.results import Chain, GuiltyNode, LayerError, NodeCounts, Place, Replay
from parity.judge.result import BuildStatus, Coverage, Mismatch, Report, Result, TypeCoverage
from parity.reference.llama import Fingerprint
from parity.trace import graph
from tests.cli import UNWRAPPED


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs a command in this process, in an empty folder. Gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", UNWRAPPED)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["parity", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def make_report():
    """A report with every way of running, and `text` in every field that a file or a library can fill."""

    def make(text="x"):
        first = Mismatch(text, "token 0, row 1", "0x3f800001 (1.0000001)", "0x3f800000 (1.0)", 1, (".xx.", "x..x"))
        common = {"op": "matmul Q8_0", "reference": "x64/vec_dot", "source": "dump", "values": 8}
        prose = dict.fromkeys(("detail", "fix", "smallest", "reproducer", "again"), text)
        fault = {"differing": 4, "max_ulp": 5, "ulp_histogram": (0, 3, 0, 1), "first": first, "warnings": (text,)}
        builds = (
            BuildStatus(text, "native", text),
            BuildStatus("neon", "qemu"),
            BuildStatus("amx", "modelled"),
            BuildStatus("avx512", None, why_skipped=f"this CPU lacks {text}"),
        )
        results = [
            Result(kernel, build.label, build.ran, verdict, **common, **extra)
            if build.ran
            else Result(kernel, build.label, None, "skipped", detail=build.why_skipped)
            for kernel, verdict, extra in (("good", "exact", {}), (text, "rounding", fault | prose))
            for build in builds
        ]
        coverage = Coverage(text, (TypeCoverage("Q8_0", 1, 32, 1, 1, ("matmul",)),), (text,))
        return Report(tuple(results), builds, {"x64": Fingerprint("x64", text, text, text, "native")}, coverage)

    return make


@pytest.fixture(scope="session")
def make_replay(make_report):
    def make(text="x"):
        report = make_report(text)
        errors = ((0, 0.0), (1, 1e-7), (2, 1e-3), (None, None))
        layers = tuple(LayerError(0, layer, text, 8, 0 if size == 0 else 4, size, size) for layer, size in errors)
        guilty = GuiltyNode(Place(0, text, "MUL_MAT", 1), text, "neon", "rounding", 4)
        return Replay(
            report.results,
            report.builds,
            trace=text,
            model=text,
            traced=graph.Fingerprint(text, text, text, text, 1, 8, False, False, False, {text: text}, {}),
            steps=1,
            unused=(text,),
            chains=(Chain("neon", False, (guilty,), layers, None, (), None, NodeCounts(9, 9, 9, 0, 0, 0)),),
            logits_exact=False,
        )

    return make
