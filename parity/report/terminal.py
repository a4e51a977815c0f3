"""A report for the terminal: quiet on success, rich on failure. Names are only ever plain text."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from rich.text import Text

from parity.judge.result import VERDICTS, Coverage, Report, Result
from parity.native.isa import install_line

STYLES = {
    "exact": "green",
    "unchecked": "cyan",
    "rounding": "yellow",
    "approximate": "magenta",
    "wrong": "bold red",
    "crashed": "bold red",
    "skipped": "dim",
}
SOURCES = {
    "dump": "recorded dump",
    "live": "run live",
    "trace": "recorded trace",
    "order": "NumPy order, proved against its dumps",
}


def printable(text: str) -> str:
    """Control characters in a name must not reach the terminal."""
    return "".join(
        character if character.isprintable() or character == "\n" else ascii(character)[1:-1] for character in text
    )


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def columns(rows: Sequence[Sequence[Text]]) -> Iterator[Text]:
    """Aligned, and never wrapped or cut to the terminal's width."""
    widths = [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        line = Text("  ").join(cell + " " * (width - cell.cell_len) for cell, width in zip(row, widths, strict=True))
        line.rstrip()
        yield line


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
    return result.verdict + "*" * (result.scalar and result.build != "scalar" and result.verdict != "skipped")


def _matched(results: Sequence[Result]) -> str:
    """The builds that a kernel equals, if that is the same wherever it is exact."""
    found = {result.matches for result in results if result.verdict == "exact"}
    if len(found) != 1:
        return "differs by build" if found else ""
    path = next(result.reference or "" for result in results if result.verdict == "exact").partition("/")[2]
    builds = [name.partition("/")[0] for name in found.pop() if name.endswith(f"/{path}")]
    return " ".join(builds) if len(builds) <= 4 else f"{' '.join(builds[:3])} +{len(builds) - 3}"


def grid(report: Report) -> Iterator[Text]:
    by_kernel: dict[str, dict[str, Result]] = {}
    for result in report.results:
        by_kernel.setdefault(result.kernel, {})[result.build] = result
    rows = [
        [plain(name, "bold") for name in ("kernel", *(build.label for build in report.builds), "values", "matches")],
        [plain(ran, "dim") for ran in ("", *(build.ran or "skipped" for build in report.builds), "each", "")],
    ]
    for kernel, by_build in by_kernel.items():
        cells = [by_build.get(build.label) for build in report.builds]
        results = list(by_build.values())
        rows.append(
            [
                plain(kernel),
                *(plain(cell_text(cell), STYLES[cell.verdict] if cell else "dim") for cell in cells),
                plain(f"{max(result.values for result in results):,}"),
                plain(_matched(results)),
            ]
        )
    yield from columns(rows)
    if any(cell_text(result).endswith("*") for result in report.results):
        yield plain("* this build has no vector code of its own for the kernel", "dim")


def headline(result: Result, report: Report) -> str:
    if not result.differing or result.reference is None:
        return result.detail
    fingerprint = report.fingerprints.get(result.reference.partition("/")[0])
    commit = f"{fingerprint.short_commit} " if fingerprint else ""
    distance = "" if result.max_ulp is None else f", by {result.max_ulp:,} ulp at most"
    return (
        f"{result.differing:,} of {result.values:,} values differ from llama.cpp {commit}{result.reference}{distance}"
    )


def failure_lines(result: Result, report: Report) -> list[tuple[str, str]]:
    """What follows the headline, as label and text."""
    lines = []
    if first := result.first:
        distance = "" if first.ulp is None else f"   {first.ulp:,} ulp"
        lines.append(("first", f"{first.case}  {first.position}   got {first.got}   want {first.want}{distance}"))
        if result.verdict == "wrong" and any("." in line for line in first.map):
            lines.append(("where", "\n".join(first.map)))
    labelled = {
        "cause": result.detail if result.detail != headline(result, report) else None,
        "equals": group_references(result.matches) if result.verdict != "unchecked" else None,
        "fix": result.fix,
        "shrunk": result.smallest,
        "saved": result.reproducer,
        "again": result.again,
    }
    return lines + [(label, text) for label, text in labelled.items() if text]


def failure(result: Result, report: Report, builds: Sequence[str] = ()) -> Text:
    where = ", ".join(builds or [result.build])
    text = plain(result.verdict, STYLES[result.verdict]) + plain(
        f"  {result.kernel}  {where}   {headline(result, report)}"
    )
    for label, line in failure_lines(result, report):
        text += plain(f"\n  {label:<8}", "dim") + plain(line.replace("\n", "\n" + " " * 10))
    return text


def failures(report: Report) -> Iterator[Text]:
    """Builds that fail in the same way are shown once."""
    alike: dict[object, list[Result]] = {}
    for result in report.checked:
        if result.verdict != "exact":
            alike.setdefault((result.kernel, result.verdict, result.detail, result.differing, result.first), []).append(
                result
            )
    for results in alike.values():
        yield Text()
        yield failure(results[0], report, [result.build for result in results])


def coverage_lines(coverage: Coverage) -> Iterator[str]:
    total = sum(it.weights for it in coverage.types)
    yield coverage.model
    for it in coverage.types:
        checked = f"{it.rows_checked:,} of {it.rows:,} rows checked ({', '.join(it.sections)})"
        share = f"{it.weights / total:6.1%} of the weights in {it.tensors:,} tensor{'s' * (it.tensors != 1)}"
        yield f"{it.type:<8}{share}: {checked if it.sections else 'the library has no kernel for them'}"
    yield from (f"left out {tensor}" for tensor in coverage.left_out)


def summary_lines(report: Report) -> Iterator[tuple[str, str]]:
    for name, it in report.fingerprints.items():
        sources = {result.source for result in report.checked if (result.reference or "").startswith(f"{name}/")}
        how = " and ".join(words for source, words in SOURCES.items() if source in sources) or "nothing compared"
        stand_in = f" (as probed: its {it.build} build)" if it.build != name else ""
        ran = "" if it.ran == "native" else f", {it.ran}"
        yield "reference", f"llama.cpp {it.short_commit} {name}{stand_in}: {how}; ggml {it.version}, {it.compiler}{ran}"
    if report.coverage:
        yield "model", "\n".join(coverage_lines(report.coverage))
    if names := [f"{build.label} = {build.name}" for build in report.builds if build.name]:
        yield "builds", ", ".join(names)
    by_fit: dict[str, list[str]] = {}
    for label in dict.fromkeys(result.build for result in report.checked):
        by_fit.setdefault(", ".join(report.fitting_builds(label)), []).append(label)
    for fit, labels in by_fit.items():
        which = "" if len(by_fit) == 1 else f" in {', '.join(labels)}"
        yield "fits", f"every kernel{which} equals {fit}" if fit else f"no one llama.cpp build fits every kernel{which}"
    warned: dict[str, dict[str, None]] = {}
    for result in report.checked:
        for warning in result.warnings:
            warned.setdefault(warning, {})[result.kernel] = None
    yield from (("warning", f"{', '.join(kernels)}: {warning}") for warning, kernels in warned.items())
    yield from (("skipped", f"{build.label}: {build.why_skipped}") for build in report.builds if not build.ran)
    if packages := tuple(dict.fromkeys(name for build in report.builds for name in build.packages)):
        yield "install", install_line(packages)


def conclusion(report: Report) -> str:
    counts = Counter(result.verdict for result in report.results)
    tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in (*VERDICTS[1:], "skipped") if counts[verdict])
    missing = f"; required but not run: {', '.join(report.missing_builds)}" if report.missing_builds else ""
    word = ("PASS", "FAIL", "NOTHING CHECKED")[report.exit_status]
    return (
        f"{word}  {tally or 'no results'}; {sum(result.values for result in report.results):,} values compared{missing}"
    )


def render(report: Report) -> Text:
    summary = [
        plain(f"{label:<11}", "dim") + plain(text.replace("\n", "\n" + " " * 11))
        for label, text in summary_lines(report)
    ]
    last = plain(conclusion(report), "bold green" if report.ok else "bold red")
    return Text("\n").join([*grid(report), *failures(report), Text(), *summary, last])
