"""A verification in words, for the terminal, the page and Markdown, and as JSON and JUnit XML."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any
from xml.etree.ElementTree import Element

from rich.text import Text

from parity.jobs.verify.results import Finding, Verification
from parity.report import junit, markdown
from parity.report.terminal import STYLES, cell, columns, labelled
from parity.report.wording import OUTCOMES, one_line
from parity.words import counted, listed

SHOWN_PER_STAGE = 5
Lines = Iterator[tuple[str, str]]


def verification_json(found: Verification) -> dict[str, Any]:
    return {"ok": found.exit_status == 0, **asdict(found)}


def finding_lines(finding: Finding) -> Lines:
    yield "wrong", f"{finding.stage}: {finding.detail}"
    if finding.key and finding.key not in finding.detail:
        yield "key", finding.key


def closing_text(found: Verification) -> str:
    if found.is_another_model:
        return "the checkpoint is not this file's original"
    if found.findings:
        stages = listed(dict.fromkeys(finding.stage for finding in found.findings))
        return f"{counted(len(found.findings), 'fault')}, in the {stages}"
    if unchecked := [stage.stage for stage in found.stages if stage.verdict == "unchecked"]:
        return f"no fault found, but the {listed(unchecked)} could not be checked"
    return "in llama.cpp, the file behaves like the checkpoint"


def _faults(found: Verification) -> Iterator[Text]:
    for stage in found.stages:
        findings = [finding for finding in found.findings if finding.stage == stage.stage]
        for finding in findings[:SHOWN_PER_STAGE]:
            yield from labelled([(label, one_line(text)) for label, text in finding_lines(finding)])
        if rest := findings[SHOWN_PER_STAGE:]:
            yield from labelled([("", f"and {len(rest):,} more, which --json and --html have")])


def _stages(found: Verification) -> Iterator[Text]:
    rows = []
    for stage in found.stages:
        first, *others = stage.summary.split("\n")
        others += [finding.detail for finding in found.approximate if finding.stage == stage.stage]
        rows.append([cell(stage.stage), cell(stage.verdict, STYLES.get(stage.verdict, "green")), cell(first)])
        rows += [[Text(), Text(), cell(line)] for line in others]
    yield from columns(rows)


def render_verification(found: Verification) -> Text:
    faults = list(_faults(found))
    outcome = OUTCOMES[found.exit_status], "bold red" if found.exit_status else "bold green"
    # With status 2 the command itself says what is missing.
    gaps = labelled([("unchecked", gap) for gap in found.unproved if found.exit_status == 1])
    lines = [*faults, Text()] if faults else []
    return Text("\n").join([*lines, *_stages(found), *gaps, Text.assemble(outcome, f"  {closing_text(found)}")])


def verification_markdown(found: Verification) -> str:
    return markdown.summary(
        [
            f"## parity verify: {OUTCOMES[found.exit_status]}",
            markdown.code(f"{found.model} against {found.checkpoint}: {closing_text(found)}"),
            markdown.fenced(found.unproved),
            markdown.fenced(_faults(found)),
            markdown.fenced(_stages(found)),
        ]
    )


def verification_junit(found: Verification) -> str:
    """A test for each stage."""
    root = Element("testsuites", name="parity.verify")
    suite = junit.add_element(root, "testsuite", name="parity.verify")
    for stage in found.stages:
        test = junit.add_element(suite, "testcase", classname="parity.verify", name=stage.stage)
        if stage.verdict == "wrong":
            details = [finding.detail for finding in found.findings if finding.stage == stage.stage] or [stage.summary]
            junit.add_element(test, "failure", "\n".join(details), type="wrong", message=details[0])
        elif stage.verdict == "unchecked":
            junit.add_element(test, "failure", type="incomplete", message=" ".join(found.unproved))
        elif stage.verdict == "not applicable":
            junit.add_element(test, "skipped", message=stage.summary)
        else:
            junit.add_element(test, "system-out", stage.summary)
    return junit.finished(root)
