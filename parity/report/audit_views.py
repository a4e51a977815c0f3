"""An audit in words, for the terminal and the page, and as JSON."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain
from typing import Any

from rich.text import Text

from parity.jobs.audit.results import COPY, Agreement, Audit, Judged, LogitReport
from parity.report.terminal import cell, columns, labelled
from parity.report.wording import OUTCOMES, one_line
from parity.words import counted, listed, some_of

SHOWN_NODES, SHOWN_NAMES, SHOWN_CHANGES = 8, 6, 3
HIDDEN_SHARE = 100  # of a setting; no likely mistake is larger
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
    return ", ".join([*words, node.part] if node.part else words) or "in one of several layers"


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
            where = f" to {some_of(cause.labels, 4)}" if cause.stage == "op" else ""
            yield "", f"with that change{where}, the error falls to {cause.residual:.2g}"
        yield from (("", f"this gives the same values: {other}") for other in cause.alike[:2])
    yield from (("" if index else "facts", fact) for index, fact in enumerate(node.facts))
    if node.span > 1 and not node.cause:
        start = some_of(node.sources) or "the tokens"
        yield "span", f"{counted(node.span, 'node')} after {start}; the fault is in one of them"
    if node.narrow_with and not node.cause:
        # In a long span, evenly spaced ones narrow it most.
        yield "narrow", "also save " + ", ".join(node.narrow_with[:: -(-len(node.narrow_with) // 24)])


def _other_steps(audit: Audit, first: Judged) -> Lines:
    """An array is judged some positions at a time, and the facts are of the first wrong ones."""
    alike = [node for node in audit.nodes if (node.sequence, node.label) == (first.sequence, first.label)]
    if not first.array:
        return
    if {node.verdict for node in alike if node.step < first.step} == {"right"}:
        yield "earlier", "the positions before these are right"
    later = [node for node in alike if node.step > first.step]
    verdicts = {node.verdict for node in later}
    if wrong := next((node for node in later if node.verdict == "wrong"), None):
        where = (
            "at later positions" if wrong.position is None else f"at later positions, starting with {wrong.position}"
        )
        yield "later", f"it is also wrong {where}"
    elif "unchecked" in verdicts:
        yield "later", "some later positions were not judged, and may be wrong too"
    elif later and first.position is not None:  # a fault that no single token shows may be in them too
        yield "later", "the positions after these are right"


def _within(share: float) -> str:
    return f"to within {100 * share:.2g}%" if share < 0.995 else f"to within {float(f'{share:.2g}'):g} times its value"


def _setting_text(setting: str, shares: dict[str, float]) -> str:
    """`shares` says for each tensor how far off the setting could be without showing there."""
    places = sorted(shares, key=shares.__getitem__)
    best, usual, worst = (shares[places[index]] for index in (0, len(places) // 2, -1))
    if best >= HIDDEN_SHARE:
        return f"{setting} was not checked: rounding would hide a wrong value"
    if usual >= HIDDEN_SHARE:
        return f"{setting} is right {_within(best)} in {places[0]}; in most others, rounding would hide a wrong value"
    text = f"{setting} is right {_within(usual)}"
    if worst >= HIDDEN_SHARE:
        return f"{text} in most tensors; in {places[-1]}, rounding would hide a wrong value"
    return text if _within(worst) == _within(usual) else f"{text} in most tensors, and {_within(worst)} in {places[-1]}"


def _setting_texts(audit: Audit) -> Iterator[str]:
    """How closely a run without a fault has pinned down each setting."""
    if not audit.arrays or audit.first_wrong or not audit.having("right"):
        return
    by_setting: dict[str, dict[str, float]] = {}
    for node in audit.nodes:
        for unseen in node.unseen:
            shares, place = by_setting.setdefault(f"{unseen.op}'s {unseen.setting}", {}), node.array or node.label
            shares[place] = min(shares.get(place, math.inf), unseen.share or math.inf)
    yield from (_setting_text(setting, shares) for setting, shares in by_setting.items())
    if not by_setting:
        yield "eps and the like were not measured, which takes more tokens or more saved tensors"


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
        yield "" if index else "right", f"{counted(count, 'tensor')}, computed with {name}"
    # An embedding that happens to fit a narrow type gets that type's limit, which says nothing of the engine.
    if right := [node for node in audit.having("right") if node.allowed and (node.op != "GET_ROWS" or not node.array)]:
        limits = sorted(node.allowed or 0 for node in right)
        widest = max(right, key=lambda node: node.allowed or 0)
        usual = f"an error of {limits[len(limits) // 2]:.2g} would show in most tensors, and a smaller one can pass"
        yield "limits", f"{usual}; the widest limit is {limits[-1]:.2g}, in {widest.array or widest.label}"
    yield from (("" if index else "settings", text) for index, text in enumerate(_setting_texts(audit)))
    for why, count in Counter(node.facts[0] for node in audit.having("unchecked")).items():
        yield "unchecked", f"{counted(count, 'tensor')}: {why}"
    for why in list(dict.fromkeys(unused.why for unused in audit.unused))[:SHOWN_NAMES]:
        yield "unused", f"{some_of([unused.name for unused in audit.unused if unused.why == why], 3)}: {why}"


def _wrong_tensors(audit: Audit) -> list[Judged]:
    """Each at the place of its cause. An engine's tensor counts once, by its first wrong step."""
    first_steps: dict[object, Judged] = {}
    for index, node in enumerate(audit.having("wrong")):
        first_steps.setdefault((node.sequence, node.label) if audit.arrays else index, node.at_fault())
    return list(first_steps.values())


def closing_text(audit: Audit) -> str:
    wrong = len(_wrong_tensors(audit))
    text = f"{wrong:,} wrong" if wrong else "no fault found"
    if audit.arrays:
        compared = {node.array for node in audit.nodes if node.array and node.verdict != "unchecked"}
        share = "all" if audit.covered == audit.total else f"{100 * audit.covered // audit.total}%"
        text += f"; {counted(len(compared), 'array')} checked, covering {share} of the model's computation"
    else:
        text += f"; {audit.checked:,} of {counted(audit.total, 'node')} checked"
    if unused := sum(array.why != COPY for array in audit.unused):
        text += f"; {counted(unused, 'array')} not used"
    if audit.filtered:
        text += "; only what the trace's --layers or --name kept was checked"
    return text


def _others(nodes: list[Judged], shown: int) -> Iterator[Text]:
    rows = [["also wrong", "error", "limit", "cause"]]
    rows += [
        [heading(node), size_text(node.error), size_text(node.allowed), cause_text(node)] for node in nodes[:shown]
    ]
    yield from columns([list(map(cell, row)) for row in rows])
    kinds = Counter(_kind_of_fault(node) for node in nodes[shown:])
    if kinds:
        yield cell("and " + listed(f"{count:,} more {kind}" for kind, count in kinds.items()))


def _kind_of_fault(node: Judged) -> str:
    if not node.array:
        return f"of {node.op}"
    return "with a cause (-v lists them)" if node.cause else "with no known cause"


def render_audit(audit: Audit, every: bool = False) -> Text:
    def block(lines: Lines) -> list[Text]:
        return [*labelled([(label, one_line(text)) for label, text in lines]), Text()]

    parts, wrong = [], _wrong_tensors(audit)
    if wrong:
        parts += block(chain(wrong_lines(wrong[0]), _other_steps(audit, wrong[0])))
    if wrong[1:]:
        parts += [*_others(wrong[1:], len(wrong) if every else SHOWN_NODES), Text()]
    outcome = (OUTCOMES[audit.exit_status], "bold red" if audit.exit_status else "bold green")
    return Text("\n").join(
        [*parts, *block(summary_lines(audit))[:-1], Text.assemble(outcome, f"  {closing_text(audit)}")]
    )
