"""The terminal's output: its length, its order and its width, and what a late error does to the exit status."""

import json
from pathlib import Path

import numpy as np
import pytest

import parity
from parity.jobs.compare import Change, Comparison
from parity.judge.result import BuildStatus, NotChecked, Report, Result, Scope
from parity.locate import FIXTURES
from parity.native.targets import best_isa
from parity.progress import part_of
from parity.report.compare_views import render_comparison
from parity.report.fitting import fitted
from parity.report.like_failures import by_failure, by_fault
from parity.report.progress_bar import Pace
from parity.report.terminal import render

NAMES = [f"kernel_with_a_long_name_{number}_" for number in range(300)]
GAPS = tuple(NotChecked("cpu", f"reason {number}", tuple(NAMES)) for number in range(30))


def result(name, verdict, **fields):
    return Result(name, "cpu", "native", verdict, **{"op": "matmul Q4_0", **fields})


def lines_of(view, width=120):
    return fitted(view, width).plain.splitlines()


def test_a_pass_is_short_however_much_was_checked_and_verbose_names_all_of_it():
    verdicts = ("exact", "rounding", "approximate")
    results = tuple(
        result(name, verdicts[number % 3], cause=f"cause-{number % 20}", warnings=(f"warning {number % 20}",))
        for number, name in enumerate(NAMES)
    )
    build = BuildStatus("cpu", "native", scope=Scope(117, 118))
    report = Report(results, (build,), accept=verdicts[1:], not_checked=GAPS)
    brief, whole = lines_of(render(report)), lines_of(render(report, verbose=True))
    assert report.ok
    assert len(brief) < 40
    assert str(build.scope) in brief[0]
    assert any(GAPS[0].why in line for line in brief)
    assert max(map(len, brief + whole)) <= 120
    assert all(word in "\n".join(whole) for word in (*NAMES, *(gap.why for gap in GAPS)))


def test_a_comparison_that_passes_is_short_however_many_kernels_changed():
    changed = (result(name, "rounding", cause="order") for name in NAMES)
    changes = tuple(Change(after.kernel, "exact", "rounding", ("real",), 5, after) for after in changed)
    comparison = Comparison("a", "b", changes, (), (), GAPS, new_exports=tuple(NAMES), scope=Scope(118, 118))
    assert comparison.ok
    assert len(lines_of(render_comparison(comparison))) < 40
    whole = render_comparison(comparison, verbose=True).plain
    assert all(name in whole for name in NAMES)


def test_failures_come_worst_first_and_one_fault_in_many_types_is_one_entry():
    tails = [result(f"dot{n}", "wrong", op=f"matmul T{n}", cause="tail", detail=f"from {n}") for n in range(29)]
    ropes = [result(f"rope{n}", "wrong", op="rope F32", cause="setting", detail=f"setting {n}") for n in range(2)]
    results = (result("fused", "rounding"), result("good", "exact"), *tails, *ropes, result("segv", "crashed"))
    groups = by_fault(by_failure(results))
    assert [(group[0][0].kernel, len(group)) for group in groups] == [
        ("segv", 1),
        ("dot0", 29),
        ("rope0", 1),
        ("rope1", 1),
        ("fused", 1),
    ]
    lines = lines_of(render(Report(results, (BuildStatus("cpu", "native"),))))
    assert lines[0].split()[:2] == ["crashed", "segv"]
    assert len(lines) < 25


@pytest.mark.parametrize("width", [40, 80, 120])
def test_lines_fit_and_lose_nothing_but_a_command_stays_whole(width):
    again, quoted = "parity check" + " --lib a.so" * 20, "`parity check" + " -k b" * 30 + "`"
    wrong = result("k", "wrong", detail="模型 is a wide word " * 20, again=again, fix=f"run {quoted} for the cause")
    view = render(Report((wrong,), (BuildStatus("cpu", "native"),)))
    lines = fitted(view, width).split("\n")
    too_long = [line.plain for line in lines if line.cell_len > width]
    assert [quoted in too_long[0], again in too_long[1], len(too_long)] == [True, True, 2]
    assert fitted(view, width).plain.split() == view.plain.split()


def test_an_error_is_measured_against_the_allowed_error():
    def share(gain):
        def silu(x):
            return (gain * x / (1 + np.exp(-x.astype(np.float64)))).astype(np.float32)

        with np.errstate(all="ignore"):
            (found,) = parity.check_function(silu, op="silu", select="real", effort="quick").results
        return found.verdict, found.first.error_share

    (rounding, small), (wrong, large), (_, larger) = share(1), share(1.25), share(1.5)
    assert (rounding, wrong) == ("rounding", "wrong")
    assert 0 < small <= 1 < large
    assert larger == pytest.approx(2 * large, rel=0.01)


def test_the_time_left_follows_the_share_done_through_the_parts_of_a_job():
    now = 0
    pace = Pace(lambda: now)
    parts = [part_of(lambda done, total, _: pace.update(done, total), part, 4) for part in range(4)]
    parts[0](0, 0, "")
    assert (pace.share, pace.seconds_left) == (0, None)
    now = 30
    parts[1](50, 100, "")
    assert (pace.share, pace.seconds_left) == (0.375, 50)


def test_a_report_that_cannot_be_written_shows_no_pass_and_hides_no_fault(cli):
    command = ("check", "--isa", "scalar", "-k", "quant_q8_1_ref", "--markdown", "/dev/full")
    status, out, errors = cli(*command)
    assert (status, out, "/dev/full" in errors) == (2, "", True)
    status, out, errors = cli(*command, "--against", "haswell", "--json", "r.json")
    assert (status, "quant_q8_1_ref" in out, "/dev/full" in errors) == (1, True, True)
    assert not json.loads(Path("r.json").read_text())["ok"]


def test_a_repeated_selection_takes_what_either_matches(cli):
    options = ("-k", "quant_q8_1_ref and real", "-k", "dequant_q4_1 and real")
    assert cli("check", "--isa", "scalar", *options, "--json", "r.json")[0] == 0
    kernels = {result["kernel"] for result in json.loads(Path("r.json").read_text())["results"]}
    assert kernels == {"quant_q8_1_ref", "dequant_q4_1", "dequant_q4_1_ref"}
    assert cli("check", "-k", "a) or (b", "-k", "rope")[0] == 2


def test_a_users_trace_is_replayed_in_the_best_native_build_and_those_required(cli):
    trace = FIXTURES / "experts-trace.gguf", "--model", FIXTURES / "experts.gguf"
    assert cli("replay", *trace, "--require", "scalar", "--json", "r.json")[0] == 0
    assert {build["label"] for build in json.loads(Path("r.json").read_text())["builds"]} == {"scalar", best_isa().name}
