"""The files that a command writes beside its terminal output."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parity.errors import ParityError
from parity.judge.known_failures import KNOWN_FAILURES, known_failures_text
from parity.judge.result import Report
from parity.overwrite import Output, OutputKind, check_outputs, starts_with, write_output
from parity.report.as_json import is_unedited_json, json_text, report_json, schema_of
from parity.report.markdown import report_markdown
from parity.report.wording import command_of

# Most runs write no page and no XML, so those views are imported when they are asked for.
if TYPE_CHECKING:
    from parity.jobs.atlas import Atlas


COMMAND = rb"(atlas|audit|bench|bench-model|check|compare|diff|dump|init|replay|trace|verify)"
JSON_START = rb'\{\s*"schema": \d+,\s*"command": "%s",' % COMMAND
JUNIT_START = rb'<\?xml version="1.0" encoding="utf-8"\?>\n<testsuites name="parity\.%s"' % COMMAND
MARKDOWN_START = rb"## parity %s: [A-Z ]+\n\n|# Atlas: which builds of llama.cpp agree\n\n" % COMMAND
HTML_START = rb"\s*<!doctype html>.*default-src 'none'; style-src 'unsafe-inline'.*<title>parity %s\b" % COMMAND


def _is_json_report(path: Path) -> bool:
    return starts_with(JSON_START)(path) and is_unedited_json(path.read_bytes())


KINDS = {
    "json": OutputKind("an unedited JSON report", _is_json_report, is_text=True),
    "junit": OutputKind("a JUnit report", starts_with(JUNIT_START), is_text=True),
    "markdown": OutputKind("a Markdown report", starts_with(MARKDOWN_START), is_text=True),
    "html": OutputKind("an HTML report", starts_with(HTML_START), is_text=True),
}


def _would_be_read_as_arrays(path: Path, inputs: Iterable[Path]) -> bool:
    """Whether the next run would take `path` for one of the arrays in an input folder."""
    places = (*path.absolute().parents, *Path(os.path.realpath(path)).parents)
    if not any(folder.is_dir() and place.is_dir() and folder.samefile(place) for folder in inputs for place in places):
        return False
    from parity.trace.user_arrays import holds_arrays

    return holds_arrays(path)


def _refuse_bad_paths(outputs: list[Output], inputs: Iterable[str | Path | None]) -> None:
    """Raises if an output may not be written, would replace an input, or would itself become one."""
    paths = [Path(path) for path in inputs if path]
    paths += [output.path for output in outputs if _would_be_read_as_arrays(output.path, paths)]
    check_outputs(outputs, paths)


def _page(document: dict[str, Any]) -> str:
    from parity.report.documents import from_json
    from parity.report.html import Section, html_page

    return html_page([Section(from_json(document))])


def _junit(report: Report) -> str:
    from parity.report.junit import report_junit

    return report_junit(report)


class Outputs:
    """Made before the long run, so that a bad path is refused at once.

    `inputs` are the paths that the command reads, and `others` the outputs that it writes itself, such as that of -o.
    """

    def __init__(
        self,
        json: Path | None = None,
        junit: Path | None = None,
        markdown: Path | None = None,
        html: Path | None = None,
        inputs: Iterable[str | Path | None] = (),
        others: Iterable[Output] = (),
        failures: Path | None = None,
    ) -> None:
        given = {"json": json, "junit": junit, "markdown": markdown, "html": html}
        self._reports = {name: Output(f"--{name}", path, KINDS[name]) for name, path in given.items() if path}
        if failures:
            self._reports["failures"] = Output("--write-known-failures", failures, KNOWN_FAILURES)
        _refuse_bad_paths([*others, *self._reports.values()], inputs)

    def write(self, command: str, document: dict[str, Any], **views: Callable[[], str]) -> None:
        """One file that cannot be written does not cost the others."""
        document = {"schema": schema_of(command), "command": command, **document}
        views = {
            "json": lambda: json_text(document),
            "html": lambda: _page(document),
            **views,
        }
        errors = []
        for name, output in self._reports.items():
            try:
                write_output(output, views[name]())
            except ParityError as error:
                errors.append(str(error))
            except OSError as error:
                errors.append(f"cannot write {output.path} for {output.option}: {error.strerror or error}.")
        if errors:
            raise ParityError("\n".join(errors))

    def write_report(self, report: Report) -> None:
        self.write(
            command_of(report),
            report_json(report),
            junit=lambda: _junit(report),
            markdown=lambda: report_markdown(report),
            failures=lambda: known_failures_text(report.results),
        )

    def write_atlas(self, atlas: "Atlas") -> None:
        from parity.report.atlas_views import atlas_markdown

        self.write("atlas", asdict(atlas), markdown=lambda: atlas_markdown(atlas))


def join_documents(paths: Sequence[Path], html: Path) -> None:
    """Writes one HTML page with a section for each of the JSON reports at `paths`."""
    from parity.report.documents import read_document
    from parity.report.html import Section, html_page

    output = Output("--html", html, KINDS["html"])
    _refuse_bad_paths([output], paths)
    sections = [Section(read_document(path), str(path)) for path in paths]
    try:
        page = html_page(sections)
    except LookupError as error:
        raise ParityError(f"One of these files contradicts itself ({error!r}). Run its command again.") from error
    write_output(output, page)
