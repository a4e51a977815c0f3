"""The pytest plugin. A test marked `parity` that takes `parity_report` runs once for each kernel and build:

@pytest.mark.parity(kernels="kernels.toml")
def test_kernels(parity_report):
    parity.assert_ok(parity_report)
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from parity.errors import ParityError

if TYPE_CHECKING:
    from parity.jobs.matrix import Cell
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
    from parity.jobs.matrix import Matrix
    from parity.jobs.request import Request

    folder = metafunc.definition.path.parent
    options = {name: _beside(folder, value) if name in PATH_OPTIONS else value for name, value in marker.kwargs.items()}
    by_case = options.pop("by_case", False)
    try:
        matrix = Matrix(Request.of(**options), by_case)
        metafunc.config.add_cleanup(matrix.checker.close)
        metafunc.parametrize("parity_report", matrix.cells, ids=[cell.id for cell in matrix.cells], indirect=True)
    except ParityError as error:
        raise pytest.Collector.CollectError(f"parity: {error}") from None


@pytest.fixture
def parity_report(request: pytest.FixtureRequest) -> "Report":
    """The report of one kernel in one build. Skips where that build cannot run."""
    if not hasattr(request, "param"):
        pytest.fail("parity_report needs @pytest.mark.parity(...) on the test.", pytrace=False)
    cell: Cell = request.param
    ran = cell.matrix.build(cell.build).ran
    is_unwanted = ran not in (None, "native") and request.config.getoption("--parity-native")
    facts = {"build": cell.build, "ran": None if is_unwanted else ran, "required": cell.matrix.required}
    request.node.user_properties.append(("parity", facts))
    if is_unwanted:
        pytest.skip(f"{cell.build} would not run natively here")
    report = cell.check()
    for result in report.results:
        if result.verdict == "skipped":
            pytest.skip(f"{cell.build}: {result.detail}" + (f"; run: {result.fix}" if result.fix else ""))
    return report


class Attendance:
    """On the controller: how each build ran, over all the workers."""

    def __init__(self, required: str) -> None:
        self.required = {label.strip() for label in required.split(",") if label.strip()}
        self.runs: dict[str, dict[str, set[str]]] = {}  # build -> test -> the ways in which it ran

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        facts: Any = dict(report.user_properties).get("parity")
        if facts and report.when == "setup":
            self.required.update(facts["required"])
            self.runs.setdefault(facts["build"], {}).setdefault(report.nodeid, set()).update(
                filter(None, [facts["ran"]])
            )

    @property
    def missing(self) -> list[str]:
        return sorted(label for label in self.required if label not in self.runs or not all(self.runs[label].values()))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.missing and session.exitstatus == pytest.ExitCode.OK and not session.config.option.collectonly:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self.runs:
            ways = {
                build: sorted(set().union(*tests.values())) or ["skipped"] for build, tests in sorted(self.runs.items())
            }
            terminalreporter.write_line(
                "parity: " + ", ".join(f"{build} ({', '.join(how)})" for build, how in ways.items())
            )
        if self.missing:
            terminalreporter.write_line(f"parity: required, but no worker ran: {', '.join(self.missing)}", red=True)
