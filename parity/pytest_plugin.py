"""The pytest plugin. A test marked `parity` that takes `parity_report` runs once for each kernel and build:

@pytest.mark.parity(kernels="kernels.toml")
def test_kernels(parity_report):
    parity.assert_ok(parity_report)
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from parity.errors import ParityError

if TYPE_CHECKING:
    from parity.jobs.check.matrix import Cell, Matrix
    from parity.judge.result import Report

PATH_OPTIONS = ("model", "kernels", "lib", "llama", "dumps", "reproducers")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("parity")
    group.addoption("--parity-require", default="", help="Fail unless some worker ran these builds: a comma list.")
    group.addoption("--parity-native", action="store_true", help="Skip builds that would be emulated or modelled.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "parity(**options): the options of parity.check, and by_case=True for a test a case"
    )
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Attendance(config.getoption("--parity-require")))


def _beside(folder: Path, value: Any) -> Any:
    """Paths are relative to the test file, which holds on a remote worker too."""
    if isinstance(value, list | tuple):
        return [_beside(folder, item) for item in value]
    if not value or str(value).startswith("hf:"):
        return value
    label, equals, path = str(value).partition("=")
    return f"{label}={folder / path}" if equals and not (folder / value).exists() else folder / value


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("parity")
    if marker is None or "parity_report" not in metafunc.fixturenames:
        return
    from parity.jobs.check.matrix import Matrix
    from parity.jobs.request import Request

    if marker.args:
        raise pytest.Collector.CollectError('parity: give the marker its options by name, like kernels="kernels.toml".')
    folder = metafunc.definition.path.parent
    options = {name: _beside(folder, value) if name in PATH_OPTIONS else value for name, value in marker.kwargs.items()}
    by_case = options.pop("by_case", False)
    try:
        matrix = Matrix(Request.of(**options), by_case)
        metafunc.config.add_cleanup(matrix.checker.close)
        if matrix.has_graphs:
            metafunc.parametrize("parity_report", [matrix], ids=["ggml"], indirect=True)
        else:
            metafunc.parametrize("parity_report", matrix.cells, ids=[cell.id for cell in matrix.cells], indirect=True)
    except ParityError as error:
        raise pytest.Collector.CollectError(f"parity: {error}") from None


def _attend(
    request: pytest.FixtureRequest, build: str, ran: str | None, required: Sequence[str], matrix: "Matrix"
) -> None:
    """Tells the controller how a build ran in this test, if it did."""
    commented_out = [] if matrix.has_graphs else [line.kernel for line in matrix.checker.lineup.commented_out]
    facts = {"build": build, "ran": ran, "required": list(required), "commented_out": commented_out}
    request.node.user_properties.append(("parity", facts))


def _check_ggml(request: pytest.FixtureRequest, matrix: "Matrix") -> "Report":
    from parity.jobs.check.run import run_check

    report = run_check(matrix.checker)
    for build in report.builds:
        _attend(request, build.label, build.ran, report.require, matrix)
    if not any(build.ran for build in report.builds):
        pytest.skip("; ".join(f"{build.label}: {build.why_skipped}" for build in report.builds))
    return report


def _check_cell(request: pytest.FixtureRequest, cell: "Cell") -> "Report":
    """Checks one kernel on one build and returns the report, or skips the test if the build cannot run here."""
    from parity.subjects.lineup import MissingLibrary

    matrix, only_native = cell.matrix, request.config.getoption("--parity-native")
    try:
        ran = matrix.build(cell.build).ran
    except MissingLibrary as error:
        if not only_native:
            raise
        # Each of several machines may have built only its own libraries. One of them must have this one.
        _attend(request, cell.build, None, [*matrix.required, cell.build], matrix)
        pytest.skip(str(error))
    if only_native and ran not in (None, "native"):
        _attend(request, cell.build, None, matrix.required, matrix)
        pytest.skip(f"{cell.build} would not run natively here")
    from parity.judge.result import is_unexcused_skip  # pytest loads this module in every project, so it imports little

    report = cell.check()
    skipped = next((result for result in report.results if result.verdict == "skipped"), None)
    is_beyond_this_cpu = skipped and skipped.cause == "cannot-run-here"
    _attend(request, cell.build, None if is_beyond_this_cpu else ran, matrix.required, matrix)
    if skipped and not (is_unexcused_skip(report, skipped) or report.builds[0].lacks_every_kernel):
        pytest.skip(f"{cell.build}: {skipped.detail}" + (f"; run: {skipped.fix}" if skipped.fix else ""))
    return report


@pytest.fixture
def parity_report(request: pytest.FixtureRequest) -> "Report":
    """The report of one kernel in one build, or of a whole ggml. Skips where that build cannot run."""
    from parity.jobs.check.matrix import Matrix

    if not hasattr(request, "param"):
        pytest.fail("parity_report needs @pytest.mark.parity(...) on the test.", pytrace=False)
    try:
        if isinstance(request.param, Matrix):
            return _check_ggml(request, request.param)
        return _check_cell(request, request.param)
    except ParityError as error:
        raise pytest.fail.Exception(f"parity: {error}", pytrace=False) from None


class Attendance:
    """On the controller: how each build ran, over all the workers."""

    def __init__(self, required: str) -> None:
        self.required = {label.strip() for label in required.split(",") if label.strip()}
        self.runs: dict[str, dict[str, set[str]]] = {}  # build -> test -> the ways in which it ran
        self.commented_out: set[str] = set()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        attended: list[Any] = [facts for name, facts in report.user_properties if name == "parity"]
        for facts in attended if report.when == "setup" else ():
            self.required.update(facts["required"])
            self.commented_out.update(facts["commented_out"])
            self.runs.setdefault(facts["build"], {}).setdefault(report.nodeid, set()).update(
                filter(None, [facts["ran"]])
            )

    @property
    def skipped_everything(self) -> bool:
        return bool(self.runs) and not any(ways for tests in self.runs.values() for ways in tests.values())

    @property
    def missing(self) -> list[str]:
        return sorted(label for label in self.required if label not in self.runs or not all(self.runs[label].values()))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        is_incomplete = self.missing or self.skipped_everything
        if is_incomplete and session.exitstatus == pytest.ExitCode.OK and not session.config.option.collectonly:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self.runs:
            ways = {
                build: sorted(set().union(*tests.values())) or ["skipped"] for build, tests in sorted(self.runs.items())
            }
            terminalreporter.write_line(
                "parity: " + ", ".join(f"{build} ({', '.join(how)})" for build, how in ways.items())
            )
        if self.commented_out:
            names = ", ".join(sorted(self.commented_out))
            terminalreporter.write_line(f"parity: commented out, so not checked: {names}", yellow=True)
        if self.skipped_everything:
            terminalreporter.write_line("parity: nothing was checked, since every build was skipped", red=True)
        if self.missing:
            terminalreporter.write_line(f"parity: required, but no worker ran: {', '.join(self.missing)}", red=True)
