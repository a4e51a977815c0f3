"""A replay for the terminal: the grid and failures of `parity check`, then what became of each build's chain."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.text import Text

from parity.report.terminal import columns, conclusion, failures, grid, plain, summary_lines
from parity.trace.replay_result import Chain, LayerError, Replay

SHOWN_NODES, SHOWN_LAYERS = 5, 12


def _size(error: float | None) -> str:
    return "not finite" if error is None else f"{error:.2g}"


def _guilty_lines(chain: Chain) -> Iterator[str]:
    for node in chain.guilty[:SHOWN_NODES]:
        count = f", {node.differing:,} value{'s' * (node.differing > 1)}" if node.differing else ""
        yield f"{node.place}  {node.place.op}  {node.kernel}: {node.verdict}{count}"
    if rest := Counter(node.kernel for node in chain.guilty[SHOWN_NODES:]):
        yield "and " + ", ".join(f"{count:,} more of {kernel}" for kernel, count in rest.items())


def _growth_lines(errors: Sequence[LayerError]) -> Iterator[str]:
    """Of the first step that differs, from its first such layer, thinned to a screenful."""
    first = next(error for error in errors if error.differing)
    rows = [error for error in errors[errors.index(first) :] if error.step == first.step]
    shown = [*rows[:-1][:: -(-len(rows) // SHOWN_LAYERS)], rows[-1]]
    table = [[f"step {first.step}", "differing", "max error", "relative"]]
    table += [
        [it.label, f"{it.differing:,} / {it.values:,}", _size(it.max_error), _size(it.relative_error)] for it in shown
    ]
    yield from (line.plain for line in columns([list(map(plain, row)) for row in table]))


def _logits_line(chain: Chain, steps: int) -> str:
    if chain.broken:
        return f"not proved: {chain.broken}"
    if chain.logits_exact:
        count, where = chain.logits[0].values, f"each of {steps} steps" if steps > 1 else "the one step"
        return f"all {count:,} are bit-identical in {where}, chained through {chain.nodes:,} nodes"
    errors = [error.max_error for error in chain.logits]
    most = None if None in errors else max(filter(None, errors), default=0.0)
    return f"differ in {sum(error.differing > 0 for error in chain.logits)} of {steps} steps; max error {_size(most)}"


def chain_lines(chain: Chain, steps: int) -> Iterator[tuple[str, str]]:
    if chain.guilty:
        yield "isolated", "\n".join(_guilty_lines(chain))
    for gap in chain.unsupplied:
        yield "no kernel", f"{gap.op}: {gap.nodes:,} node{'s' * (gap.nodes > 1)}, first {gap.first}"
    if any(error.differing for error in chain.layers):
        yield "chained", "\n".join(_growth_lines(chain.layers))
    yield "logits", _logits_line(chain, steps)
    if token := chain.first_changed_token:
        yield "token", f"step {token.step} is the first to change: {token.got}, where llama.cpp chose {token.want}"
    elif not chain.logits_exact and not chain.broken:
        yield "token", "every step chooses llama.cpp's token"


def _labelled(label: str, text: str) -> Text:
    return plain(f"{label:<11}", "dim") + plain(text.replace("\n", "\n" + " " * 11))


def render_replay(replay: Replay) -> Text:
    alike: dict[tuple[tuple[str, str], ...], list[str]] = {}
    ran = {build.label: "" if build.ran == "native" else f" ({build.ran})" for build in replay.builds}
    for chain in replay.chains:
        alike.setdefault(tuple(chain_lines(chain, replay.steps)), []).append(chain.build + ran[chain.build])
    lines = [*grid(replay), *failures(replay)]
    for story, builds in alike.items():
        lines += [Text(), _labelled("build", ", ".join(builds)), *(_labelled(*line) for line in story)]
    lines += [Text(), _labelled("trace", f"{replay.trace}: {replay.traced}"), _labelled("model", replay.model)]
    refused = {(it.kernel, it.detail): None for it in replay.results if it.cause == "cannot-take-node"}
    lines += [_labelled("skipped", f"{kernel} {why}") for kernel, why in refused]
    if replay.unused:
        lines.append(_labelled("unused", f"no node needs {', '.join(replay.unused)}"))
    lines += [_labelled(label, text) for label, text in summary_lines(replay) if label != "fits"]
    logits = "; logits exact" if replay.logits_exact else "; logits not exact"
    return Text("\n").join([*lines, plain(conclusion(replay) + logits, "bold green" if replay.ok else "bold red")])
