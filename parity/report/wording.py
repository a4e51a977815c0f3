"""What every view of a report says, as plain strings. Each view escapes them in its own way."""

import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from pathlib import Path

from parity.jobs.replay.results import Replay
from parity.judge.result import Coverage, NotChecked, Report, Result, is_known, new_cases
from parity.native.targets import Ran, install_line
from parity.ops.base import size_words
from parity.reference.pin import short_commit
from parity.verdicts import VERDICTS, Verdict, is_fault
from parity.words import counted, listed, some_of

SOURCES = {
    "dump": "recorded dump",
    "live": "run live",
    "trace": "recorded trace",
    "order": "NumPy order, proved against its dumps",
}
OUTCOMES = ("PASS", "FAIL", "INCOMPLETE")  # by exit status
SHOWN_LINES = 12
SHOWN_NAMES = 2000  # characters
SCALAR_NOTE = "* this build has no vector code of its own for the kernel"

Lines = Iterable[tuple[str, str]]  # label and text


def one_line(text: str) -> str:
    """Control characters, and bytes that were not UTF-8, are spelt out as in a Python string."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def printable(text: str) -> str:
    return "\n".join(map(one_line, text.split("\n")))


def build_label(build: str, ran: Ran | None) -> str:
    return build if ran == "native" else f"{build} ({ran or 'skipped'})"


def build_labels(results: Iterable[Result]) -> str:
    return ", ".join(build_label(result.build, result.ran) for result in results)


def by_kernel(report: Report) -> dict[str, dict[str, Result]]:
    """The rows of the grid, each by build."""
    rows: dict[str, dict[str, Result]] = {}
    for result in report.results:
        rows.setdefault(result.kernel, {})[result.build] = result
    listed_apart = {name for gap in report.not_checked for name in gap.names}
    return {
        kernel: row
        for kernel, row in rows.items()
        if kernel not in listed_apart or any(result.verdict != "skipped" for result in row.values())
    }


def is_notable(row: dict[str, Result]) -> bool:
    return any(not result.is_pass and result.verdict != "skipped" for result in row.values())


def _is_scalar_fallback(result: Result) -> bool:
    """Whether a build for a vector ISA ran the kernel, and has no vector code for it."""
    return result.scalar and result.build != "scalar" and result.verdict != "skipped"


def has_scalar_cells(report: Report) -> bool:
    return any(map(_is_scalar_fallback, report.results))


def failure_groups(report: Report) -> list[list[Result]]:
    """What is not exact. Builds that fail in the same way are one group."""
    alike: dict[object, list[Result]] = {}
    for result in report.checked:
        if not (result.is_pass or is_known(result)):
            failure = result.kernel, result.verdict, result.detail, result.differing, result.first
            alike.setdefault(failure, []).append(result)
    return list(alike.values())


def group_references(names: Iterable[str]) -> str:
    """`x64/vec_dot, sse42/vec_dot, x64/batch` as `x64, sse42 (vec_dot); x64 (batch)`."""
    by_path: dict[str, list[str]] = {}
    for name in names:
        build, _, path = name.partition("/")
        by_path.setdefault(path, []).append(build)
    by_builds: dict[str, list[str]] = {}
    for path, builds in by_path.items():
        by_builds.setdefault(", ".join(builds), []).append(path)
    return "; ".join(f"{builds} ({', '.join(paths)})" for builds, paths in by_builds.items())


def cell_text(result: Result | None) -> str:
    if result is None:
        return "-"
    if result.cause == "symbol-absent":
        return "absent"
    if is_known(result):
        return f"{result.verdict} (known)"
    return f"{result.verdict}*" if _is_scalar_fallback(result) else result.verdict


def matched(results: Sequence[Result]) -> str:
    """The builds that a kernel equals, if that is the same wherever it is exact."""
    found = {result.matches for result in results if result.verdict == "exact"}
    if len(found) != 1:
        return "differs by build" if found else ""
    path = next(result.reference or "" for result in results if result.verdict == "exact").partition("/")[2]
    builds = [name.partition("/")[0] for name in found.pop() if name.endswith(f"/{path}")]
    return " ".join(builds) if len(builds) <= 4 else f"{' '.join(builds[:3])} +{len(builds) - 3}"


def _leads_with_counts(result: Result) -> bool:
    """Whether the headline counts the values that differ. Otherwise it gives the cause."""
    is_generated = result.verdict == "wrong" and result.generated  # the counts are of the cases that it passed
    return bool(result.differing and result.reference and not is_generated)


def headline(result: Result, report: Report) -> str:
    if result.reference is None or not _leads_with_counts(result):
        return result.detail
    fingerprint = report.fingerprints.get(result.reference.partition("/")[0])
    commit = f"{fingerprint.short_commit} " if fingerprint else ""
    distance = "" if result.max_ulp is None else f", by {result.max_ulp:,} ulp at most"
    return (
        f"{result.differing:,} of {result.values:,} values differ from llama.cpp {commit}{result.reference}{distance}"
    )


def some_lines(lines: Sequence[str]) -> list[str]:
    rest = [f"and {len(lines) - SHOWN_LINES:,} more, which --json lists"] if len(lines) > SHOWN_LINES else []
    return [*map(one_line, lines[:SHOWN_LINES]), *rest]


def known_failure_lines(results: Iterable[Result], no_longer_failing: Sequence[str]) -> Iterator[tuple[str, str]]:
    if known := {result.kernel: counted(len(result.known_cases), "case") for result in results if result.known_cases}:
        yield "known", one_line(", ".join(f"{kernel} fails {cases}" for kernel, cases in known.items()))
    if no_longer_failing:
        heading = "these known failures passed or did not run. Remove those that are fixed from the file:"
        yield "not failed", "\n".join([heading, *some_lines(no_longer_failing)])


def failure_lines(result: Result, report: Report, in_terminal: bool = True) -> list[tuple[str, str]]:
    """What follows the headline, as label and text."""
    lines = []
    if first := result.first:
        distance = "" if first.ulp is None else f"   {first.ulp:,} ulp"
        values = ("   got {}   want {}" if in_terminal else "\ngot  {}\nwant {}").format(first.got, first.want)
        lines.append(("first", f"{first.case}  {first.position}{values}{distance}"))
        if in_terminal and result.verdict == "wrong" and any("." in line for line in first.map) and first.map[0][1:]:
            lines.append(("where", "\n".join(first.map)))
    equals = group_references(result.matches) if result.verdict != "unchecked" else ""
    if equals and result.verdict == "wrong":
        equals += ", where it is right"
    labelled = {
        "cause": result.detail if _leads_with_counts(result) else None,
        "new": "\n".join(some_lines(new_cases(result))) if result.known_cases else None,
        "equals": equals,
        "fix": result.fix,
        "shrunk": result.smallest,
        "saved": result.reproducer,
        "again": result.again,
    }
    return lines + [(label, text) for label, text in labelled.items() if text]


def coverage_lines(coverage: Coverage) -> Iterator[str]:
    total = sum(covered.weights for covered in coverage.types)
    yield coverage.model
    for covered in coverage.types:
        checked = f"{covered.rows_checked:,} of {covered.rows:,} rows checked ({', '.join(covered.sections)})"
        share = f"{covered.weights / total:6.1%} of the weights in {counted(covered.tensors, 'tensor')}"
        yield f"{covered.type:<8}{share}: {checked if covered.sections else 'the library has no kernel for them'}"
    yield from (f"left out {tensor}" for tensor in coverage.left_out)


def _effort_line(effort: str, results: Sequence[Result], report: Report) -> str:
    largest = reduce(operator.or_, (Counter(result.largest) for result in results))
    sizes = listed(size_words(axis, size) for axis, size in largest.items())
    line = f"{effort}: {counted(sum(result.generated for result in results), 'generated case')}, with up to {sizes}"
    if len(results) == sum(bool(result.effort) for result in report.results):
        return line
    every = Counter(result.build for result in report.results if result.effort)
    shares = Counter(result.build for result in results)
    builds = (
        build if some == every[build] else f"{counted(some, 'kernel')} of {build}" for build, some in shares.items()
    )
    return f"{line}; for {listed(builds)}"


def not_checked_lines(gaps: Iterable[NotChecked]) -> Iterator[tuple[str, str]]:
    for gap in gaps:
        names = ", ".join(gap.names)
        if len(names) > SHOWN_NAMES:
            names = f"{', '.join(gap.names[:3])} and {len(gap.names) - 3:,} more, which --json lists"
        yield "left out", one_line(f"not checked in {gap.build}: {gap.why}: {names}")


def ranges_text(ranges: Iterable[tuple[int, int]]) -> str:
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)


def evidence_lines(report: Report) -> Iterator[tuple[str, str]]:
    """What a pass rests on, and what it leaves out."""
    for effort in dict.fromkeys(result.effort for result in report.results if result.effort and result.generated):
        yield "effort", _effort_line(effort, [result for result in report.results if result.effort == effort], report)
    unreached = (
        result.kernel
        for result in report.checked
        if result.needs_bits and not result.effort and not is_fault(result.verdict)
    )
    if report.effort and (kernels := list(dict.fromkeys(unreached))):
        yield "effort", f"no generated case ran for {counted(len(kernels), 'kernel')}, so real sizes were not checked"
    yield from not_checked_lines(report.not_checked)
    for line in report.commented_out:
        why = f": {line.why}" if line.why else ""
        yield "left out", one_line(f"{line.kernel} is commented out in the manifest, and may have a bug{why}")
    for build in (build for build in report.builds if build.never_ran):
        found = [
            f"{Path(missed.file).name}:{ranges_text(missed.lines)} in {missed.function}"
            for missed in build.never_ran or ()
        ]
        yield "never ran", "\n".join([one_line(f"in {build.label}:"), *some_lines(found)])


def _stopped_lines(results: Iterable[Result]) -> Iterator[tuple[str, str]]:
    alike: dict[str, dict[str, list[str]]] = {}  # why -> build -> kernels
    for result in results:
        alike.setdefault(result.detail, {}).setdefault(result.build, []).append(result.kernel)
    for why, by_build in alike.items():
        for kernels in dict.fromkeys(map(tuple, by_build.values())):
            builds = [build for build, its in by_build.items() if tuple(its) == kernels]
            yield "skipped", f"{', '.join(kernels)} in {', '.join(builds)} {why}"


def scope_lines(report: Report) -> Iterator[tuple[str, str]]:
    """How many of each ggml build's ops were judged."""
    for build in report.builds:
        if build.scope:
            results = (result for result in report.checked if result.build == build.label)
            nodes = sum(result.cases for result in results if not result.needs_bits)
            yield "scope", f"{build.scope} of {build.label}, on {counted(nodes, 'node')}"


def summary_lines(report: Report) -> Iterator[tuple[str, str]]:
    yield from scope_lines(report)
    for name, fingerprint in report.fingerprints.items():
        sources = {result.source for result in report.checked if (result.reference or "").startswith(f"{name}/")}
        how = " and ".join(words for source, words in SOURCES.items() if source in sources) or "nothing compared"
        stand_in = f" (as probed: its {fingerprint.build} build)" if fingerprint.build != name else ""
        ran = "" if fingerprint.ran == "native" else f", {fingerprint.ran}"
        built = f"ggml {fingerprint.version}, {fingerprint.compiler}{ran}"
        yield "reference", f"llama.cpp {fingerprint.short_commit} {name}{stand_in}: {how}; {built}"
    if report.coverage:
        yield "model", "\n".join(map(one_line, coverage_lines(report.coverage)))
    yield from evidence_lines(report)
    if names := [f"{build.label} = {build.name}" for build in report.builds if build.name]:
        yield "builds", ", ".join(names)
    by_fit: dict[str, list[str]] = {}
    for label in dict.fromkeys(result.build for result in report.checked):
        by_fit.setdefault(", ".join(report.fitting_builds(label)), []).append(label)
    for fit, labels in by_fit.items():
        which = "" if len(by_fit) == 1 else f" in {', '.join(labels)}"
        yield "fits", f"every kernel{which} equals {fit}" if fit else f"no one llama.cpp build fits every kernel{which}"
    if report.accept:
        yield "accepted", f"{', '.join(report.accept)}, besides exact"
    yield from known_failure_lines(report.results, report.no_longer_failing)
    warned: dict[str, dict[str, None]] = {}
    for result in report.checked:
        for warning in result.warnings:
            warned.setdefault(warning, {})[result.kernel] = None
    yield from (("warning", f"{', '.join(kernels)}: {warning}") for warning, kernels in warned.items())
    yield from (("skipped", f"{build.label}: {build.why_skipped}") for build in report.builds if not build.ran)
    yield from _stopped_lines(result for result in report.results if result.verdict == "skipped" and result.ran)
    if packages := tuple(dict.fromkeys(name for build in report.builds for name in build.packages)):
        yield "install", install_line(packages)


def verdict_counts(results: Iterable[Result]) -> dict[Verdict, int]:
    counts = Counter(result.verdict for result in results)
    return {verdict: counts[verdict] for verdict in (*VERDICTS[1:], VERDICTS[0]) if counts[verdict]}


def totals(report: Report) -> str:
    tally = ", ".join(f"{count} {verdict}" for verdict, count in verdict_counts(report.results).items())
    parts = list(dict.fromkeys(str(build.scope) for build in report.builds if build.scope))
    parts += [tally or "no results", f"{sum(result.values for result in report.results):,} values compared"]
    parts += [f"required but not run: {', '.join(report.missing_builds)}"] if report.missing_builds else []
    if known := sum(is_known(result) for result in report.results):
        parts.insert(1, f"{known:,} of the failures known")
    if isinstance(report, Replay):
        parts.append(f"{report.output_kind} {'exact' if report.logits_exact else 'not exact'}")
    if report.commented_out:
        parts.append(f"commented out, so not checked: {some_of(line.kernel for line in report.commented_out)}")
    return "; ".join(parts)


def compared_with(report: Report) -> str:
    """The references that decided the verdicts, as a sentence."""
    names = dict.fromkeys(result.reference for result in report.checked if result.reference)
    commits = (
        [report.traced.commit]
        if isinstance(report, Replay)
        else [fingerprint.commit for fingerprint in report.fingerprints.values()]
    )
    commit = ", ".join(dict.fromkeys(map(short_commit, commits)))
    return f"Against llama.cpp {commit}: {group_references(names)}." if names else ""


def conclusion(report: Report) -> str:
    return f"{OUTCOMES[report.exit_status]}  {totals(report)}"


def command_of(report: Report) -> str:
    return "replay" if isinstance(report, Replay) else "check"
