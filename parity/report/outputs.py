"""The files that a command writes beside its terminal output."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parity.errors import ParityError
from parity.files import whole_or_nothing
from parity.judge.result import Report
from parity.report.as_json import SCHEMA, json_text, report_json, write_text
from parity.report.markdown import report_markdown
from parity.report.wording import command_of

# Most runs write no page and no XML, so those views are imported when they are asked for.
if TYPE_CHECKING:
    from parity.jobs.atlas import Atlas


class _OnlyTrying(Exception):
    pass


def _require_writable(path: Path) -> None:
    with suppress(_OnlyTrying), whole_or_nothing(path):
        if path.exists() and not os.access(path, os.W_OK):
            raise ParityError(f"cannot write {path}: it is read-only; name another file")
        raise _OnlyTrying


def _page(document: dict[str, Any]) -> str:
    from parity.report.documents import from_json
    from parity.report.html import Section, html_page

    return html_page([Section(from_json(document))])


def _junit(report: Report) -> str:
    from parity.report.junit import report_junit

    return report_junit(report)


class Outputs:
    """Made before the long run, so that a bad path is refused at once. `spare` are files not to be overwritten."""

    def __init__(
        self,
        json: Path | None = None,
        junit: Path | None = None,
        markdown: Path | None = None,
        html: Path | None = None,
        spare: Iterable[str | Path | None] = (),
    ) -> None:
        given = {"json": json, "junit": junit, "markdown": markdown, "html": html}
        self._paths = {kind: path for kind, path in given.items() if path}
        taken = {os.path.realpath(path): "another argument" for path in spare if path}
        for kind, path in self._paths.items():
            _require_writable(path)
            real = os.path.realpath(path)
            if real in taken and (path.is_file() or not path.exists()):  # a device may take any number
                raise ParityError(f"--{kind} would overwrite {path}, which {taken[real]} names too. Name another file.")
            taken[real] = f"--{kind}"

    def write(self, command: str, document: dict[str, Any], **views: Callable[[], str]) -> None:
        """One file that cannot be written does not cost the others."""
        document = {"schema": SCHEMA, "command": command, **document}
        views = {
            "json": lambda: json_text(document),
            "html": lambda: _page(document),
            **views,
        }
        errors = []
        for kind, path in self._paths.items():
            try:
                write_text(path, views[kind]())
            except ParityError as error:
                errors.append(str(error))
        if errors:
            raise ParityError("\n".join(errors))

    def write_report(self, report: Report) -> None:
        self.write(
            command_of(report),
            report_json(report),
            junit=lambda: _junit(report),
            markdown=lambda: report_markdown(report),
        )

    def write_atlas(self, atlas: "Atlas") -> None:
        from parity.report.atlas_views import atlas_markdown

        self.write("atlas", asdict(atlas), markdown=lambda: atlas_markdown(atlas))


def join_documents(paths: Sequence[Path], html: Path) -> None:
    from parity.report.documents import read_document
    from parity.report.html import Section, html_page

    Outputs(html=html, spare=paths)
    sections = [Section(read_document(path), str(path)) for path in paths]
    try:
        page = html_page(sections)
    except LookupError as error:
        raise ParityError(f"One of these files contradicts itself ({error!r}). Run its command again.") from error
    write_text(html, page)
