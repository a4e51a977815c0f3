"""An audit in words, for the terminal and the page, and as JSON."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain
from typing import Any

from rich.text import Text

from parity.jobs.audit.results import Agreement, Audit, Judged, LogitReport
from parity.report.terminal import cell, columns, labelled
from parity.report.wording import OUTCOMES, one_line
from parity.words import counted, listed, some_of

SHOWN_NODES, SHOWN_NAMES, SHOWN_CHANGES = 8, 6, 3
Lines = Iterator[tuple[str, str]]


def audit_json(audit: Audit) -> dict[str, Any]:
    return {"ok": audit.exit_status == 0, **asdict(audit)}


def size_text(error: float | None) -> str:
    return "not finite" if error is None else f"{error:.2g}"


def cause_text(node: Judged) -> str:
    return str(node.cause or "")


def place_text(node: Judged) -> str:
    """Where an engine's fault lies, as in "layer 7, attention"."""
    words = [] if node.sequence is None else [f"sequence {node.sequence}"]
    if node.stage == "tokens":
        return ", ".join([*words, "before the model"])
    if node.layer is not None:
        words.append(
            f"layer {node.layer}" if node.cause or node.part or node.sources else f"layer {node.layer} or earlier"
        )
    return ", ".join([*words, node.part] if node.part else words) or "somewhere in its span"


def heading(node: Judged) -> str:
    """An engine's tensor goes by the engine's own name for it, and a trace's by its label and op."""
    if node.stage == "tokens":
        return f"the tokens  {place_text(node)}"
    return f"{node.array}  {place_text(node)}" if node.array else str(node)


def wrong_lines(node: Judged) -> Lines:
    yield "wrong", heading(node)
    if node.error is not None and node.allowed is not None:
        error, allowed = size_text(node.error), size_text(node.allowed)
        if error == allowed:
            error, allowed = f"{node.error:.4g}", f"{node.allowed:.4g}"
        yield "error", f"{error} of a token's length, where {node.arithmetic} explains {allowed}"
    if cause := node.cause:
        yield "cause", cause_text(node)
        if cause.labels:
            where = f" in {some_of(cause.labels, 4)}" if cause.stage == "op" else ""
            yield "", f"with that{where}, an error of {cause.residual:.2g} is left"
        yield from (("", f"these tensors cannot tell that from: {other}") for other in cause.alike[:2])
    yield from (("" if index else "facts", fact) for index, fact in enumerate(node.facts))
    if node.span > 1 and not node.cause:
        start = some_of(node.sources) or "the tokens"
        yield "span", f"{counted(node.span, 'node')} after {start}; the fault is in one of them"
    if node.narrow_with and not node.cause:
        # In a long span, evenly spaced ones narrow it most.
        yield "narrow", "also save " + ", ".join(node.narrow_with[:: -(-len(node.narrow_with) // 24)])


def _later_steps(audit: Audit, first: Judged) -> Lines:
    """An array is judged some positions at a time, and the facts are of the first wrong ones."""
    alike = (node for node in audit.nodes if (node.sequence, node.label) == (first.sequence, first.label))
    verdicts = {node.verdict for node in alike if node.step > first.step and first.array}
    if "wrong" in verdicts:
        yield "later", "some later positions are wrong too"
    elif "unchecked" in verdicts:
        yield "later", "some later positions were not judged"


def _how_far(share: float | None) -> str:
    if share is None or share >= 100:
        return "any likely amount"
    return f"{100 * share:.2g}%" if share < 0.995 else f"{float(f'{share:.2g}'):g} times its value"


def _unseen_texts(audit: Audit) -> Iterator[str]:
    """What a tensor that is right does not rule out."""
    if not audit.arrays or not audit.having("right"):
        return
    by_setting: dict[str, dict[str, float]] = {}
    for unseen in (unseen for node in audit.nodes for unseen in node.unseen):
        shares = by_setting.setdefault(f"{unseen.op} {unseen.setting}", {})
        shares[unseen.label] = min(shares.get(unseen.label, math.inf), unseen.share or math.inf)
    for setting, shares in by_setting.items():
        labels = sorted(shares, key=shares.__getitem__)
        least, usual, most = (_how_far(shares[labels[index]]) for index in (0, len(labels) // 2, -1))
        text = f"{setting} could be off by {usual}"
        if least != usual:
            text += f" in most places; in {labels[0]} by only {least}"
        if most != usual:
            text += f"; in {labels[-1]} by {most}"
        yield text
    if by_setting:
        yield "any other fault could pass if it stays within the limits"
    else:
        yield "any fault within those limits: these steps and spans allow no fit of a setting such as eps"


def _agreement_text(agreement: Agreement) -> str:
    kl, top = size_text(agreement.kl_divergence), agreement.same_top_token
    return f"{agreement.name}: KL divergence {kl} from float32, and the same top token at {top:.1%} of the positions"


def _logit_texts(report: LogitReport) -> Iterator[str]:
    yield _agreement_text(report.engine)
    yield from (f"sound {_agreement_text(agreement)}" for agreement in report.sound)
    for changed in sorted(report.changed, key=lambda changed: changed.near_tie)[:SHOWN_CHANGES]:
        tie = "a near tie" if changed.near_tie else "no near tie"
        yield (
            f"after position {changed.position} the top token is {changed.got}, and {changed.want} in float32: "
            f"{tie}, with logits {changed.gap:.2g} apart"
        )
    if rest := report.changed[SHOWN_CHANGES:]:
        ties = sum(changed.near_tie for changed in report.changed)
        yield f"and {len(rest):,} more; of all {len(report.changed):,}, {ties:,} are near ties"


def summary_lines(audit: Audit) -> Lines:
    yield ("trace", f"{audit.trace}: {audit.traced}") if audit.trace else ("graph", audit.traced)
    yield "model", audit.model
    if audit.arrays:
        yield "arrays", audit.arrays + (f": {counted(len(audit.tokens), 'token')}" if audit.tokens else "")
    if audit.logits:
        yield from (("" if index else "logits", text) for index, text in enumerate(_logit_texts(audit.logits)))
    for index, (name, count) in enumerate(audit.arithmetics.items()):
        yield "" if index else "fits", f"{name}: {counted(count, 'tensor')}"
    if right := [node for node in audit.having("right") if node.allowed]:
        limits = sorted(node.allowed or 0 for node in right)
        widest = max(right, key=lambda node: node.allowed or 0)
        usual = f"an error of {limits[len(limits) // 2]:.2g} would show in most tensors"
        yield "limits", f"{usual}; the widest limit is {limits[-1]:.2g}, in {widest.array or widest.label}"
    yield from (("" if index else "unseen", text) for index, text in enumerate(_unseen_texts(audit)))
    for why, count in Counter(node.facts[0] for node in audit.having("unchecked")).items():
        yield "unchecked", f"{counted(count, 'tensor')}: {why}"
    for why in list(dict.fromkeys(unused.why for unused in audit.unused))[:SHOWN_NAMES]:
        yield "unused", f"{some_of([unused.name for unused in audit.unused if unused.why == why], 3)}: {why}"


def closing_text(audit: Audit) -> str:
    wrong = len(audit.having("wrong"))
    text = f"{wrong:,} wrong" if wrong else "no fault found"
    text += f"; {audit.checked:,} of {counted(audit.total, 'node')} checked"
    if between := audit.covered - audit.checked:
        text += f", and {between:,} more through them"
    if audit.unused:
        text += f"; {counted(len(audit.unused), 'array')} not used"
    if audit.filtered:
        text += "; only what the trace's --layers or --name kept was checked"
    return text


def _others(nodes: list[Judged], shown: int) -> Iterator[Text]:
    rows = [["also wrong", "error", "limit", "cause"]]
    rows += [
        [heading(node), size_text(node.error), size_text(node.allowed), cause_text(node)] for node in nodes[:shown]
    ]
    yield from columns([list(map(cell, row)) for row in rows])
    if rest := Counter(node.op if node.cause or node.span == 1 else "no known op" for node in nodes[shown:]):
        yield cell("and " + listed(f"{count:,} more of {op}" for op, count in rest.items()))


def render_audit(audit: Audit, every: bool = False) -> Text:
    def block(lines: Lines) -> list[Text]:
        return [*labelled([(label, one_line(text)) for label, text in lines]), Text()]

    parts, wrong = [], [node.at_fault() for node in audit.having("wrong")]
    if audit.arrays:  # each array once, by its first wrong step
        wrong = list({(node.sequence, node.label): node for node in reversed(wrong)}.values())
        wrong.sort(key=[node.at_fault() for node in audit.having("wrong")].index)
    if wrong:
        parts += block(chain(wrong_lines(wrong[0]), _later_steps(audit, wrong[0])))
    if wrong[1:]:
        parts += [*_others(wrong[1:], len(wrong) if every else SHOWN_NODES), Text()]
    outcome = (OUTCOMES[audit.exit_status], "bold red" if audit.exit_status else "bold green")
    return Text("\n").join(
        [*parts, *block(summary_lines(audit))[:-1], Text.assemble(outcome, f"  {closing_text(audit)}")]
    )
