"""One self-contained page: no script, no network, and every chart inline SVG."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from parity.jobs.atlas import Atlas
from parity.jobs.audit.results import Audit
from parity.jobs.verify.results import Verification
from parity.judge.result import Report, Result
from parity.ops.base import PATHS
from parity.overwrite import with_checksum
from parity.report import (
    atlas_tables,
    atlas_views,
    audit_charts,
    audit_views,
    charts,
    replay_views,
    verify_charts,
    verify_views,
    wording,
)
from parity.report.documents import Bench, Document
from parity.report.like_failures import by_failure
from parity.version import __version__
from parity.words import counted

SHORT_GRID = 30  # kernels; a longer grid folds away its exact rows if there are others
MEANINGS = {
    "exact": "every bit is llama.cpp's",
    "unchecked": "no fault, but no reference for its bits",
    "rounding": "right arithmetic, other rounding",
    "approximate": "a sound but different method",
    "wrong": "no rounding explains it",
    "crashed": "a signal, a hang or a stray access",
    "skipped": "did not run",
}
WAYS = {"qemu": "run under emulation", "modelled": "instructions that this CPU lacks were modelled in software"}
WAYS["wasmtime"] = "a WebAssembly module, compiled for this CPU by wasmtime"

Rows = dict[str, dict[str, Result]]


@dataclass(frozen=True)
class Section:
    document: Document
    source: str = ""  # the file that it was read from

    @property
    def command(self) -> str:
        if isinstance(self.document, Report):
            return wording.command_of(self.document)
        if isinstance(self.document, Audit):
            return "audit"
        if isinstance(self.document, Verification):
            return "verify"
        return "atlas" if isinstance(self.document, Atlas) else "bench"

    @property
    def outcome(self) -> str:
        """The word for the section's result, such as FAIL. It is empty where there is nothing to pass."""
        if isinstance(self.document, Report | Audit | Verification):
            return wording.OUTCOMES[self.document.exit_status]
        failed = isinstance(self.document, Bench) and not all(result.ok for result in self.document.results)
        return "FAIL" if failed else ""


def split_grid(report: Report) -> tuple[Rows, Rows]:
    """The rows that are shown at once, and those that are folded away."""
    rows = wording.by_kernel(report)
    notable = {kernel: row for kernel, row in rows.items() if wording.is_notable(row)}
    if not notable or len(rows) <= SHORT_GRID:
        return rows, {}
    return notable, {kernel: row for kernel, row in rows.items() if kernel not in notable}


def group_numbers(groups: Sequence[Sequence[Result]]) -> dict[tuple[str, str], int]:
    return {(result.kernel, result.build): number for number, alike in enumerate(groups, 1) for result in alike}


def _visible(value: object) -> object:
    """Jinja escapes what this returns, unless it is the output of one of our macros."""
    return value if isinstance(value, Markup) else wording.printable(str(value))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("parity.report"),
        autoescape=True,
        finalize=_visible,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"commas": "{:,}".format, "counted": counted}
    environment.globals |= {
        "wording": wording,
        "charts": charts,
        "audit_charts": audit_charts,
        "audit_views": audit_views,
        "replay_views": replay_views,
        "verify_charts": verify_charts,
        "verify_views": verify_views,
        "atlas_views": atlas_views,
        "atlas_tables": atlas_tables,
        "by_failure": by_failure,
        "split_grid": split_grid,
        "group_numbers": group_numbers,
        "MEANINGS": MEANINGS,
        "WAYS": WAYS,
        "PATHS": PATHS,
    }
    return environment


def html_page(sections: Sequence[Section]) -> str:
    page = _environment().get_template("page.html.j2").render(sections=sections, version=__version__)
    return with_checksum(page + "\n", "<!-- {} -->")
