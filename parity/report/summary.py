"""The lines that close a report: what was checked, against what, and what was left out.

With `verbose`, every list is whole. Without it, a list gives its first few entries and counts the rest.
"""

import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from pathlib import Path

from parity.judge.result import Coverage, NotChecked, Report, Result, is_known
from parity.native.targets import install_line
from parity.ops.base import size_words
from parity.report.wording import Lines, one_line, ranges_text, some_lines
from parity.verdicts import is_fault
from parity.words import counted, listed, some_of

SOURCES = {
    "dump": "recorded dump",
    "live": "run live",
    "trace": "recorded trace",
    "order": "NumPy order, proved against its dumps",
}
WAYS = {"native": "native", "qemu": "emulated by qemu", "modelled": "modelled", "wasmtime": "in wasmtime"}
BRIEF_NAMES, BRIEF_CHARACTERS, BRIEF_LINES = 8, 60, 4
LONGEST_LIST = 2000  # characters; a build has hundreds of mangled exports
MAIN_AXES = ("tokens", "rows", "k", "keys")


def names_text(names: Iterable[str], verbose: bool) -> str:
    """A list of names. The brief form has as many as fit in half a line."""
    names = list(dict.fromkeys(names))
    most, room = (len(names), LONGEST_LIST) if verbose else (BRIEF_NAMES, BRIEF_CHARACTERS)
    while most > 1 and len(", ".join(names[:most])) > room:
        most -= 1
    return one_line(some_of(names, most))


def first_few(lines: Lines, verbose: bool, most: int = BRIEF_LINES) -> Lines:
    """Lines with one label. The brief form keeps the first few."""
    lines = list(lines)
    if verbose or len(lines) <= most + 1:
        return lines
    return [*lines[:most], (lines[0][0], f"and {len(lines) - most:,} more such lines, which -v shows")]


def _scope_lines(report: Report) -> Lines:
    """How many of each ggml build's ops were judged."""
    for build in report.builds:
        if build.scope:
            results = (result for result in report.checked if result.build == build.label)
            nodes = sum(result.cases for result in results if not result.needs_bits)
            yield "scope", f"{build.scope} of {build.label}, on {counted(nodes, 'node')}"


def _build_lines(report: Report, verbose: bool) -> Lines:
    by_way = {
        words: ", ".join(build.label for build in report.builds if build.ran == way) for way, words in WAYS.items()
    }
    if ways := [f"{words}: {labels}" for words, labels in by_way.items() if labels]:
        yield "builds", one_line("; ".join(ways))
    names = [f"{build.label} = {build.name}" for build in report.builds if build.name]
    if names and (verbose or len(names) == 1):
        yield "", one_line(", ".join(names))


def _reference_lines(report: Report, verbose: bool) -> Lines:
    alike: dict[tuple[str, str], list[str]] = {}
    for name, fingerprint in report.fingerprints.items():
        sources = {result.source for result in report.checked if (result.reference or "").startswith(f"{name}/")}
        how = " and ".join(words for source, words in SOURCES.items() if source in sources) or "nothing compared"
        if verbose:
            how += f"; ggml {fingerprint.version}, {fingerprint.compiler}"
        stand_in = f" (as probed: its {fingerprint.build} build)" if fingerprint.build != name else ""
        ran = "" if fingerprint.ran == "native" else f" ({fingerprint.ran})"
        alike.setdefault((fingerprint.short_commit, how), []).append(f"{name}{stand_in}{ran}")
    for (commit, how), builds in alike.items():
        yield "reference", f"llama.cpp {commit} {', '.join(builds)}: {how}"


def _coverage_lines(coverage: Coverage) -> Iterator[str]:
    total = sum(covered.weights for covered in coverage.types)
    yield coverage.model
    for covered in coverage.types:
        checked = f"{covered.rows_checked:,} of {covered.rows:,} rows checked ({', '.join(covered.sections)})"
        share = f"{covered.weights / total:6.1%} of the weights in {counted(covered.tensors, 'tensor')}"
        yield f"{covered.type:<8}{share}: {checked if covered.sections else 'the library has no kernel for them'}"
    yield from (f"left out {tensor}" for tensor in coverage.left_out)


def _coverage_text(coverage: Coverage, verbose: bool) -> str:
    if verbose:
        return "\n".join(map(one_line, _coverage_lines(coverage)))
    checked, rows = (sum(getattr(covered, key) for covered in coverage.types) for key in ("rows_checked", "rows"))
    text = f"{coverage.model}: {checked:,} of {rows:,} rows of weights checked"
    if lacking := [covered.type for covered in coverage.types if not covered.sections]:
        text += f"; no kernel for {', '.join(lacking)}"
    if coverage.left_out:
        text += f"; {counted(len(coverage.left_out), 'tensor')} left out"
    return one_line(text)


def _effort_line(effort: str, report: Report, verbose: bool) -> str:
    results = [result for result in report.results if result.effort == effort]
    largest = reduce(operator.or_, (Counter(result.largest) for result in results))
    axes = list(largest) if verbose else [axis for axis in largest if axis in MAIN_AXES] or list(largest)
    sizes = listed(size_words(axis, largest[axis]) for axis in axes)
    line = f"{effort}: {counted(sum(result.generated for result in results), 'generated case')}, with up to {sizes}"
    if len(results) == sum(bool(result.effort) for result in report.results):
        return line
    if not verbose:
        return f"{line}; for {counted(len({result.kernel for result in results}), 'kernel')}"
    every = Counter(result.build for result in report.results if result.effort)
    shares = Counter(result.build for result in results)
    builds = (
        build if some == every[build] else f"{counted(some, 'kernel')} of {build}" for build, some in shares.items()
    )
    return f"{line}; for {listed(builds)}"


def _effort_lines(report: Report, verbose: bool) -> Lines:
    for effort in dict.fromkeys(result.effort for result in report.results if result.effort and result.generated):
        yield "effort", _effort_line(effort, report, verbose)
    unreached = {
        result.kernel
        for result in report.checked
        if result.needs_bits and not result.effort and not is_fault(result.verdict)
    }
    if report.effort and unreached:
        yield "effort", f"no generated case ran for {counted(len(unreached), 'kernel')}, so real sizes were not checked"


def not_checked_lines(gaps: Sequence[NotChecked], verbose: bool) -> Lines:
    """What a ggml build has and the check left out, with a line for each reason."""
    if verbose:
        return [
            ("left out", one_line(f"not checked in {gap.build}: {gap.why}: {names_text(gap.names, True)}"))
            for gap in gaps
        ]
    by_reason: dict[str, list[str]] = {}
    for gap in gaps:
        by_reason.setdefault(gap.why, []).extend(gap.names)
    lines = [("left out", one_line(f"{why}: {names_text(names, False)}")) for why, names in by_reason.items()]
    return first_few(lines, verbose, 2 * BRIEF_LINES)


def _commented_out_lines(report: Report) -> Lines:
    for line in report.commented_out:
        why = f": {line.why}" if line.why else ""
        yield "left out", one_line(f"{line.kernel} is commented out in the manifest, and may have a bug{why}")


def _never_ran_lines(report: Report, verbose: bool) -> Lines:
    for build in (build for build in report.builds if build.never_ran):
        found = [
            f"{Path(missed.file).name}:{ranges_text(missed.lines)} in {missed.function}"
            for missed in build.never_ran or ()
        ]
        where = one_line(f"in {build.label}:")
        if verbose:
            yield "never ran", "\n".join([where, *some_lines(found, verbose)])
        else:
            yield "never ran", f"{where} {names_text(found, verbose)}"


def _exact_lines(report: Report) -> Lines:
    """Names the kernels that are exact in every build, where there are few enough to read."""
    inexact = {result.kernel for result in report.checked if result.verdict != "exact"}
    kernels = dict.fromkeys(result.kernel for result in report.checked if result.kernel not in inexact)
    if 0 < len(kernels) <= BRIEF_NAMES:
        yield "exact", one_line(", ".join(kernels))


def _fit_lines(report: Report, verbose: bool) -> Lines:
    by_fit: dict[str, list[str]] = {}
    with_wrong_nodes = {result.build for result in report.failures if not result.needs_bits}
    for label in dict.fromkeys(result.build for result in report.checked if result.needs_bits):
        if label not in with_wrong_nodes:
            by_fit.setdefault(", ".join(report.fitting_builds(label)), []).append(label)
    for fit, labels in by_fit.items():
        which = "" if len(by_fit) == 1 else f" in {', '.join(labels)}"
        if fit:
            yield "fits", f"every kernel{which} equals {fit}"
        elif verbose or report.ok:
            yield "fits", f"no one llama.cpp build fits every kernel{which}"


def accepted_lines(results: Iterable[Result], verbose: bool) -> Lines:
    """The results that pass without being exact, with a line for each verdict and cause."""
    by_cause: dict[str, list[str]] = {}
    for result in results:
        by_cause.setdefault(result.verdict + (f" ({result.cause})" if result.cause else ""), []).append(result.kernel)
    lines = [("accepted", f"{cause}: {names_text(kernels, verbose)}") for cause, kernels in by_cause.items()]
    return first_few(lines, verbose)


def known_failure_lines(results: Iterable[Result], no_longer_failing: Sequence[str], verbose: bool) -> Lines:
    if known := [
        f"{result.kernel} fails {counted(len(result.known_cases), 'case')}" for result in results if result.known_cases
    ]:
        yield "known", names_text(known, verbose)
    if no_longer_failing:
        heading = "these known failures passed or did not run. Remove those that are fixed from the file:"
        yield "not failed", "\n".join([heading, *some_lines(no_longer_failing, verbose)])


def _warning_lines(report: Report, verbose: bool) -> Lines:
    warned: dict[str, list[str]] = {}
    for result in report.checked:
        for warning in result.warnings:
            warned.setdefault(warning, []).append(result.kernel)
    return [("warning", f"{names_text(kernels, verbose)}: {warning}") for warning, kernels in warned.items()]


def _skipped_lines(report: Report, verbose: bool) -> Lines:
    """The builds that did not run, and then the kernels that could not run in a build that did."""
    labels_by_reason: dict[str, list[str]] = {}
    for build in report.builds:
        if not build.ran:
            labels_by_reason.setdefault(build.why_skipped, []).append(build.label)
    yield from (("skipped", f"{', '.join(labels)}: {why}") for why, labels in labels_by_reason.items())
    alike: dict[str, dict[str, list[str]]] = {}  # why -> build -> kernels
    for result in report.results:
        if result.verdict == "skipped" and result.ran:
            alike.setdefault(result.detail, {}).setdefault(result.build, []).append(result.kernel)
    lines = []
    for why, by_build in alike.items():
        for kernels in dict.fromkeys(map(tuple, by_build.values())):
            builds = [build for build, its in by_build.items() if tuple(its) == kernels]
            lines.append(("skipped", f"{names_text(kernels, verbose)} in {', '.join(builds)} {why}"))
    yield from first_few(lines, verbose)


def summary_lines(report: Report, verbose: bool = True) -> Iterator[tuple[str, str]]:
    yield from _scope_lines(report)
    yield from _build_lines(report, verbose)
    yield from _reference_lines(report, verbose)
    if report.coverage:
        yield "model", _coverage_text(report.coverage, verbose)
    yield from _effort_lines(report, verbose)
    yield from not_checked_lines(report.not_checked, verbose)
    yield from first_few(_commented_out_lines(report), verbose)
    yield from first_few(_never_ran_lines(report, verbose), verbose)
    if not verbose:
        yield from _exact_lines(report)
    yield from _fit_lines(report, verbose)
    unlike = (result for result in report.checked if not (result.is_pass or is_known(result)))
    yield from accepted_lines((result for result in unlike if result.verdict in report.accept), verbose)
    yield from known_failure_lines(report.results, report.no_longer_failing, verbose)
    yield from first_few(_warning_lines(report, verbose), verbose)
    yield from _skipped_lines(report, verbose)
    if packages := tuple(dict.fromkeys(name for build in report.builds for name in build.packages)):
        yield "install", install_line(packages)
