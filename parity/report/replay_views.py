"""A replay for the terminal: the failures and summary of `parity check`, then what became of each build's chain."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.text import Text

from parity.jobs.replay.results import Chain, LayerError, NodeCounts, Replay
from parity.judge.result import Report
from parity.report.audit_views import cause_text, size_text
from parity.report.summary import first_few, names_text, summary_lines
from parity.report.terminal import cell, columns, findings, labelled, last_line
from parity.report.wording import build_label, one_line
from parity.words import counted

SHOWN_NODES, SHOWN_LAYERS = 5, 12


def error_text(error: float | None) -> str:
    return "not finite" if error is None else f"{error:.2g}"


def _guilty_lines(chain: Chain) -> Iterator[str]:
    for node in chain.guilty[:SHOWN_NODES]:
        count = f", {counted(node.differing, 'value')}" if node.differing else ""
        yield f"{node.place}  {node.place.op}  {node.kernel}: {node.verdict}{count}"
    if rest := Counter(node.kernel for node in chain.guilty[SHOWN_NODES:]):
        yield "and " + ", ".join(f"{count:,} more of {kernel}" for kernel, count in rest.items())


def _growth_lines(errors: Sequence[LayerError]) -> Iterator[str]:
    """A table of the error by layer in the first step that differs, from its first such layer, thinned to a
    screenful."""
    first = next(error for error in errors if error.differing)
    rows = [error for error in errors[errors.index(first) :] if error.step == first.step]
    shown = [*rows[:-1][:: -(-len(rows) // SHOWN_LAYERS)], rows[-1]]
    table = [[f"step {first.step}", "differing", "max error", "relative"]]
    table += [
        [
            error.label,
            f"{error.differing:,} / {error.values:,}",
            error_text(error.max_error),
            error_text(error.relative_error),
        ]
        for error in shown
    ]
    yield from (line.plain for line in columns([list(map(cell, row)) for row in table]))


def _logits_line(chain: Chain, steps: int) -> str:
    if chain.broken:
        return f"not proved: {chain.broken}"
    if chain.logits_exact:
        last = chain.logits[-1]
        alike = sum(output.label == last.label for output in chain.logits)  # an encoder's step has no logits
        count, where = last.values, f"each of {alike} steps" if alike > 1 else "the one step"
        return f"all {count:,} are bit-identical in {where}, chained through {chain.node_counts.computed:,} nodes"
    errors = [error.max_error for error in chain.logits]
    most = None if None in errors else max(filter(None, errors), default=0.0)
    return (
        f"differ in {sum(error.differing > 0 for error in chain.logits)} of {steps} steps; max error {error_text(most)}"
    )


def _share(checked: int, total: int) -> str:
    return f"{checked:,} of {counted(total, 'node')} checked"


def _nodes_line(counts: NodeCounts) -> str:
    parts = {
        "by this build": counts.by_build,
        "by our kernels in its place": counts.by_ours,
        "by NumPy orders, for want of a kernel": counts.by_numpy,
        "that only move data": counts.moves,
    }
    shown = "; ".join(f"{count:,} {how}" for how, count in parts.items() if count)
    return _share(counts.checked, counts.total) + (f": {shown}" if shown else "")


def chain_lines(chain: Chain, replay: Replay) -> Iterator[tuple[str, str]]:
    if chain.guilty:
        yield "isolated", "\n".join(map(one_line, _guilty_lines(chain)))
    for gap in chain.unsupplied:
        what = f"{gap.op} is unsupported" if gap.unsupported else gap.op
        yield "no kernel", one_line(f"{what}: {counted(gap.nodes, 'node')}, first {gap.first}")
    yield "nodes", _nodes_line(chain.node_counts)
    if any(error.differing for error in chain.layers):
        if chain.first_tie:
            yield "tie", one_line(f"{chain.first_tie} is sorted rightly, but with equal values in another order")
        yield "chained", "\n".join(_growth_lines(chain.layers))
    yield replay.output_kind, _logits_line(chain, replay.steps)
    if token := chain.first_changed_token:
        yield "token", f"step {token.step} is the first to change: {token.got}, where llama.cpp chose {token.want}"
    elif not chain.logits_exact and not chain.broken and replay.output_kind == "logits":
        yield "token", "every step chooses llama.cpp's token"


def chain_groups(replay: Replay) -> dict[str, Chain]:
    """Builds whose chains went alike are one group, under their labels."""
    ran = {build.label: build.ran for build in replay.builds}
    alike: dict[object, list[Chain]] = {}
    for chain in replay.chains:
        alike.setdefault((tuple(chain_lines(chain, replay)), chain.layers), []).append(chain)
    return {
        ", ".join(build_label(chain.build, ran[chain.build]) for chain in chains): chains[0]
        for chains in alike.values()
    }


def chains(replay: Replay) -> Iterator[Text]:
    """A paragraph for each group of builds. Where all went alike, the summary's list of builds names them."""
    groups = chain_groups(replay)
    for builds, chain in groups.items():
        yield from labelled([("build", builds)] if len(groups) > 1 else [])
        yield from labelled(chain_lines(chain, replay))
        yield from [Text()] if len(groups) > 1 else []


def closing_lines(report: Report, verbose: bool = True) -> Iterator[tuple[str, str]]:
    """The summary of a check or of a replay."""
    if not isinstance(report, Replay):
        yield from summary_lines(report, verbose)
        return
    yield "trace", f"{report.trace if verbose else Path(report.trace).name}: {report.traced}"
    if verbose:
        yield "model", report.model
    if found := report.nonfinite:
        where = f"{found.place}  {found.place.op}" if found.place else "a node that the filter left out"
        yield "wrong", one_line(f"the traced llama.cpp makes {found.detail}, first in {where}")
    if wrong := report.wrong_in_trace:
        cause = cause_text(wrong[0])
        yield "wrong", f"the traced llama.cpp itself, in {counted(len(wrong), 'node')}; `parity audit` lists them"
        yield "first", f"{wrong[0]}, off by {size_text(wrong[0].error)}" + (f": {cause}" if cause else "")
    refused = {(result.kernel, result.detail): None for result in report.results if result.cause == "cannot-take-node"}
    yield from first_few((("skipped", f"{kernel} {why}") for kernel, why in refused), verbose)
    if report.unused:
        yield "unused", f"no node needs {names_text(report.unused, verbose)}"
    yield from (line for line in summary_lines(report, verbose) if line[0] not in ("fits", "exact"))


def render_replay(replay: Replay, verbose: bool = False) -> Text:
    summary = labelled(closing_lines(replay, verbose))
    last = last_line(replay)
    if replay.chains:
        fewest = min((chain.node_counts for chain in replay.chains), key=lambda counts: counts.checked)
        last.append(f"; {_share(fewest.checked, fewest.total)}")
    return Text("\n").join([*findings(replay, verbose), *chains(replay), *summary, last])
