"""JUnit XML: a suite for each build and a test for each kernel. It holds a failure just when the command fails."""

from collections.abc import Iterable
from dataclasses import replace
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from rich.text import Text

from parity.jobs.replay.results import Chain, Replay
from parity.judge.result import BuildStatus, Report, Result, is_known
from parity.overwrite import with_checksum
from parity.report import wording
from parity.report.replay_views import chain_lines, closing_lines
from parity.report.terminal import failure, labelled
from parity.report.wording import build_label, one_line, printable

COUNTS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def add_element(parent: Element, tag: str, text: str = "", **attributes: str) -> Element:
    # XML cannot hold most control characters, even as references.
    element = SubElement(parent, tag, {name: one_line(value) for name, value in attributes.items()})
    element.text = printable(text) or None
    return element


def _test(suite: Element, name: str) -> Element:
    return add_element(suite, "testcase", classname=suite.attrib["name"], name=name)


def _text(lines: Iterable[Text]) -> str:
    return "\n".join(line.plain for line in lines)


def _add_result(suite: Element, result: Result, report: Report) -> None:
    test = _test(suite, result.kernel)
    if result.verdict == "skipped":
        add_element(test, "skipped", message=result.detail + (f"; run: {result.fix}" if result.fix else ""))
    elif result.is_pass and not result.needs_bits:
        add_element(test, "system-out", f"{result.verdict}: {result.values:,} values are within the op's bound")
    elif result.is_pass:
        passed = f"exact: {result.values:,} values equal llama.cpp {result.reference} ({result.source})"
        add_element(test, "system-out", "\n".join([passed, *(f"warning: {warning}" for warning in result.warnings)]))
    elif is_known(result):
        add_element(test, "skipped", failure([result], report).plain, message="a known failure")
    elif result.verdict in report.accept:
        add_element(test, "system-out", f"accepted, but not exact:\n{failure([result], report).plain}")
    else:
        message = f"{result.verdict}: {wording.headline(result, report)}"
        add_element(test, "failure", failure([result], report).plain, type=result.verdict, message=message)


def _add_chain(suite: Element, chain: Chain, replay: Replay) -> None:
    lines = list(chain_lines(chain, replay))
    test = _test(suite, f"{replay.output_kind}, chained")
    story, logits = _text(labelled(lines)), dict(lines)[replay.output_kind]
    guilty = {(node.kernel, node.build) for node in chain.guilty}
    results = tuple(
        result for result in replay.results if result.build == chain.build or (result.kernel, result.build) in guilty
    )
    alone = replace(replay, results=results, chains=(chain,), require=(), idle_kernels=())
    if not (chain.logits_exact or alone.ok):
        add_element(test, "failure", story, type="logits", message=logits)
    elif chain.broken:
        add_element(test, "skipped", story, message=logits)
    else:
        add_element(test, "system-out", story if chain.logits_exact else f"accepted, but not exact:\n{story}")


def _add_suite(root: Element, build: BuildStatus, report: Report) -> None:
    suite = add_element(root, "testsuite", name=f"{root.attrib['name']}.{build_label(build.label, build.ran)}")
    properties = add_element(suite, "properties")
    for name, value in {"build": build.label, "ran": build.ran or "skipped"}.items():
        add_element(properties, "property", name=name, value=value)
    for result in report.results:
        if result.build == build.label:
            _add_result(suite, result, report)
    if isinstance(report, Replay):
        for chain in (chain for chain in report.chains if chain.build == build.label):
            _add_chain(suite, chain, report)
    if not build.ran and suite.find("testcase") is None:
        add_element(_test(suite, "every kernel"), "skipped", message=build.why_skipped)


def _add_run(root: Element, report: Report) -> None:
    """What fails the command though no kernel did."""
    suite = add_element(root, "testsuite", name=root.attrib["name"])
    reasons = {build.label: build.why_skipped for build in report.builds}
    for label in report.require:
        test = _test(suite, f"required build {label}")
        if label in report.missing_builds:
            why = reasons.get(label) or "--isa or -k left it nothing to check"
            add_element(test, "failure", type="missing-build", message=f"{label} is required, but did not run: {why}")
    if isinstance(report, Replay) and (report.nonfinite or report.wrong_in_trace):
        why = "; ".join(text for label, text in closing_lines(report) if label in ("wrong", "first"))
        add_element(_test(suite, "the trace is right"), "failure", type="wrong-trace", message=why)
    test = _test(suite, "something was checked")
    if not report.checked:
        add_element(test, "failure", type="nothing-checked", message="Nothing was checked.")
    if report.exit_status == 2 and root.find(".//failure") is None:
        add_element(
            _test(suite, "everything was checked"), "failure", type="incomplete", message=" ".join(report.unproved)
        )
    add_element(suite, "system-out", _text(labelled(closing_lines(report))))


def report_junit(report: Report) -> str:
    root = Element("testsuites", name=f"parity.{wording.command_of(report)}")
    for build in report.builds:
        _add_suite(root, build, report)
    _add_run(root, report)
    return finished(root)


def finished(root: Element) -> str:
    """The file's text, with each suite's counts."""
    for element in (root, *root):
        element.attrib |= {name: str(len(element.findall(f".//{tag}"))) for name, tag in COUNTS.items()}
    del root.attrib["skipped"]  # the schema that Jenkins checks has it only on a suite
    indent(root)
    return with_checksum(f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, "unicode")}\n', "<!-- {} -->")
