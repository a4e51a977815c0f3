"""Traces and their differences, for the terminal and as JSON. Names from files are only ever plain text."""

import shlex
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

from rich.text import Text

from parity.jobs.diff import NodeDiff, Side, TraceDiff
from parity.report.terminal import cell, columns
from parity.report.wording import ulps_text
from parity.trace.file import Trace
from parity.trace.record import UNOBSERVED
from parity.trace.user_arrays import holds_arrays
from parity.words import counted

SHOWN_NODES = 10
SHOWN_NAMES = 4
SHOWN_TOKENS = 32
FUSED = "a run without the recorder gives other logits: recording every node turns the device's fused kernels off"


def trace_json(trace: Trace) -> dict[str, Any]:
    steps = [
        {
            "tokens": step.tokens,
            "chosen": step.chosen,
            "output": step.output_kind,
            "output_node": step.output_node and step.output_node.label,
            "nodes": [
                {"label": n.label, "op": n.op, "layer": n.layer, "type": n.output.type, "shape": n.written_shape}
                for n in step.nodes
                if not n.is_view
            ],
        }
        for step in trace.steps
    ]
    return {
        "path": str(trace.path),
        "model": trace.model_name,
        "fingerprint": asdict(trace.fingerprint),
        "inputs_hash": trace.inputs_hash,
        "prompt": trace.prompt,
        "filtered": trace.filtered,
        "steps": steps,
    }


def render_trace(trace: Trace) -> Text:
    nodes, size = sum(len(step.nodes) for step in trace.steps), trace.path.stat().st_size
    last, more = trace.steps[-1], len(trace.prompt) - SHOWN_TOKENS
    if last.output_kind == "logits":
        result = _line("chose", " ".join(str(step.chosen) for step in trace.steps if step.chosen is not None))
    else:
        result = _line("returned", f"embeddings of {counted(last.output.size, 'value')}")
    if UNOBSERVED in trace.fingerprint.environment:
        check = _line("note", FUSED, "yellow")
    else:
        check = _line("checked", f"a run without the recorder gives the same {last.output_kind}")
    lines = (
        _line("wrote", f"{trace.path}: {nodes:,} nodes in {counted(len(trace.steps), 'step')}, {size / 1e6:,.1f} MB"),
        _line("ran", str(trace.fingerprint)),
        _line("prompt", " ".join(map(str, trace.prompt[:SHOWN_TOKENS])) + (f" and {more:,} more" if more > 0 else "")),
        result,
        check,
    )
    return Text("\n").join(lines)


def diff_json(diff: TraceDiff) -> dict[str, Any]:
    first = diff.first
    return {
        "ok": diff.exit_status == 0,
        "first": first and asdict(first),
        **asdict(diff),
    }


def render_diff(diff: TraceDiff, shown: int | None = SHOWN_NODES) -> Text:
    """`shown` is how many differing nodes are listed; None lists all."""
    sides = {"A": diff.a, "B": diff.b}
    parts: list[Text] = [_line(key, f"{side.path}: {side.description}") for key, side in sides.items()]
    if first := diff.first:
        parts += [*_first_lines(first), Text(), *_node_table(diff.differing[:shown]), Text(), *_step_lines(diff)]
        parts.append(_line("next", f"Rounding alone makes most tensors differ. To find a wrong op: `{_audit(diff)}`"))
    else:
        values = sum(node.distance.values for node in diff.nodes)
        compared = f"all {values:,} values of the {len(diff.nodes):,} tensors compared"
        if diff.unproved:
            parts.append(_line("partial", f"{compared} agree, but that is too little", "red"))
        else:
            parts.append(_line("equal", compared, "green"))
    parts += [_unmatched_line(key, side) for key, side in sides.items() if side.unmatched]
    return Text("\n").join([*parts, *(_line("note", note, "yellow") for note in diff.notes)])


def _audit(diff: TraceDiff) -> str:
    paths = [diff.a.path, diff.b.path] if holds_arrays(Path(diff.b.path)) else [diff.b.path]
    return shlex.join(["parity", "audit", *paths, "--model", "MODEL.gguf"])


def _first_lines(node: NodeDiff) -> list[Text]:
    distance = node.distance
    place = f"step {node.step}" + (f", layer {node.layer}" if node.layer is not None else "")
    place += f", sequence {node.sequence}" if node.sequence is not None else ""
    title = _line("first", f"{node.label}  {node.op or ''}  {place}", "red")
    if distance.first is None:
        return [title, _line("", f"A has the shape {node.shape}, and B {distance.other_shape}")]
    most = f", by {ulps} at most" if (ulps := ulps_text(distance.max_ulps)) else ""
    apart = f"   {ulps}" if (ulps := ulps_text(distance.first.ulps)) else ""
    return [
        title,
        _line("", f"{distance.differing:,} of {distance.values:,} values differ{most}"),
        _line("", f"at {list(distance.first.index)}   A {distance.first.a}   B {distance.first.b}{apart}"),
    ]


def _node_table(nodes: tuple[NodeDiff, ...]) -> list[Text]:
    rows = [[cell(heading, "bold") for heading in ("step", "node", "op", "differing", "max error", "relative", "")]]
    for node in nodes:
        distance = node.distance
        count = f"{distance.differing:,} / {distance.values:,}" if distance.first else "other shape"
        ulps = ulps_text(distance.max_ulps)
        error = "" if distance.max_error is None else f"{distance.max_error:.2g}"
        relative = "" if distance.relative_error is None else f"{distance.relative_error:.2g}"
        rows.append([cell(text) for text in (str(node.step), node.label, node.op or "", count, error, relative, ulps)])
    return list(columns(rows, to_the_right=range(3, 7)))


def _step_lines(diff: TraceDiff) -> list[Text]:
    lines = []
    for step, group in groupby(diff.nodes, lambda node: node.step):
        nodes = list(group)
        text = f"{sum(node.distance.differing > 0 for node in nodes):,} of {len(nodes):,} tensors differ"
        if nodes[-1].op is None and (error := nodes[-1].distance.max_error) is not None:
            text += f"; logits by up to {error:.2g}"
        lines.append(_line(f"step {step}", text))
    return lines


def _unmatched_line(key: str, side: Side) -> Text:
    names = ", ".join(side.unmatched[:SHOWN_NAMES])
    if len(side.unmatched) > SHOWN_NAMES:
        names += ", ..."
    return _line("note", f"{len(side.unmatched):,} only in {key}, and not compared: {names}", "yellow")


def _line(heading: str, text: str, colour: str = "") -> Text:
    return Text.assemble((f"{heading:<8}  ", f"bold {colour}".strip()), cell(text))
