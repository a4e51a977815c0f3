"""Tells a wrong node from one whose arguments mean something else in an old release or a fork of one."""

from collections.abc import Iterator
from dataclasses import replace

from parity.jobs.audit.recorded import RecordedJudge
from parity.samples.trials import SMALL, Inputs
from parity.trace.graph import Node
from parity.trace.memory import Memory

ENUMS = ("mode", "part")  # the parameters whose values are names in ggml.h, which a build may number otherwise


def other_meaning(computed: Node, inputs: Inputs) -> str | None:
    """How the build reads the node's arguments, if its result is right for another reading of them."""
    judge = RecordedJudge(Memory(), on_device=True, searches=0)
    readings = _readings(computed, inputs)
    return next((words for words, node in readings if judge.judge_alone(node).verdict == "right"), None)


def _readings(node: Node, inputs: Inputs) -> Iterator[tuple[str, Node]]:
    op, params = inputs.op, inputs.sample.params
    # The backward ops took their gradient last until 2025.
    if op.name.endswith("_BACK") and len(node.sources) == 2 and node.source(0).shape == node.source(1).shape:
        yield "takes its two sources in the other order", replace(node, sources=node.sources[::-1])
    for name in (name for name in ENUMS if name in params):
        for value in sorted({sample.params.get(name, 0) for sample in op.samples(SMALL)} - {params[name]}):
            words = f"takes {name} = {params[name]} for what llama.cpp calls {value}"
            yield words, replace(node, params=op.op_params({**params, name: value}))
