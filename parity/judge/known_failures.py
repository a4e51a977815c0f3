"""The file that lists the failures which a project already knows, so that only new ones fail a check."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from parity.errors import ParityError
from parity.files import read_at_most
from parity.judge.result import Report, Result, new_cases
from parity.overwrite import OutputKind, starts_with, with_checksum

LARGEST_FILE = 64 << 20
TITLE = "# Known failures, for parity's --known-failures"
NEW_CASES = "fails new cases, beside the known ones"
LEGEND = "kernel | verdict | case"
KNOWN_FAILURES = OutputKind("a list of known failures", starts_with(TITLE.encode()), is_text=True)


class KnownFailure(NamedTuple):
    """One case of one kernel. Any other case of that kernel, and the other verdict on this one, is a new failure."""

    kernel: str
    verdict: str
    case: str

    def __str__(self) -> str:
        return " | ".join(self)


def _entry(*fields: str) -> KnownFailure:
    """Spaces do not count, so that a file's columns may be aligned."""
    return KnownFailure(*(" ".join(field.split()) for field in fields))


def failures_of(result: Result) -> list[KnownFailure]:
    return [_entry(result.kernel, verdict, case) for case, verdict in result.failed_cases.items()]


def read_known_failures(path: Path) -> frozenset[KnownFailure]:
    try:
        if (content := read_at_most(path, LARGEST_FILE)) is None:
            raise ParityError(f"--known-failures: {path} is larger than the limit of {LARGEST_FILE >> 20} MiB.")
        text = content.decode("utf-8-sig")
    except OSError as error:
        raise ParityError(
            f"--known-failures: cannot read {path}: {error.strerror}. --write-known-failures makes such a file."
        ) from error
    except UnicodeError as error:
        raise ParityError(f"--known-failures: {path} is not UTF-8 text. Save it as UTF-8.") from error
    entries = set()
    for number, line in enumerate(text.splitlines(), 1):
        if not (entry := line.partition("#")[0].strip()):
            continue
        fields = [field.strip() for field in entry.split("|", 2)]
        if len(fields) < len(KnownFailure._fields) or not all(fields) or fields[1] not in ("wrong", "crashed"):
            raise ParityError(
                f"{path}, line {number}: expected `{LEGEND}`, where the verdict is wrong or crashed, "
                f"and found {entry[:100]!r}."
            )
        entries.add(_entry(*fields))
    return frozenset(entries)


def known_failures_text(results: Iterable[Result]) -> str:
    """A file that lists every failure of these results, sorted, so that it changes little from run to run."""
    entries = sorted({entry for result in results for entry in failures_of(result)})
    return with_checksum("\n".join([TITLE, f"# {LEGEND}", *map(str, entries), ""]), "# {}")


def with_known_failures(report: Report, known: frozenset[KnownFailure], is_whole: bool) -> Report:
    """The report with its known failures marked. Unless it `is_whole`, -k may have left out some kernels, and their
    entries are not reported as unused."""

    def marked(result: Result) -> Result:
        entries = zip(result.failed_cases, failures_of(result), strict=True)
        result = replace(result, known_cases=tuple(case for case, entry in entries if entry in known))
        if (new := new_cases(result)) and new[0] != next(iter(result.failed_cases)):  # the cause is a known case's
            result = replace(result, verdict=result.failed_cases[new[0]], cause="unexplained", detail=NEW_CASES)
            return replace(result, first=None, fix=None, smallest=None, reproducer=None, reference=None)
        return result

    failing = {entry for result in report.results for entry in failures_of(result)}
    checked = {result.kernel for result in report.checked}
    unused = (entry for entry in sorted(known - failing) if is_whole or entry.kernel in checked)
    return replace(report, results=tuple(map(marked, report.results)), no_longer_failing=tuple(map(str, unused)))
