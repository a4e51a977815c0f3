"""silu(x) * y"""

import numpy as np

from parity.ops.base import Case, Graph, Operand, Spelling, TracedNode
from parity.ops.silu import Silu


class Swiglu(Silu):
    name = "swiglu"
    operands = (Operand("x"), Operand("y", aliases="up"))
    nodes = ("SWIGLU",)
    spellings = (Spelling(name, "swi_?glu|silu_(and_)?mul", "x, y, out, k"),)

    def ggml_graph(self, case: Case) -> Graph:
        return Graph("ggml_swiglu_split", "x", "y")

    @classmethod
    def of_node(cls, node: TracedNode) -> list[Case]:
        if node.format(1):
            return [node.by_rows(cls(), x=node.numbers(0), y=node.numbers(1))]
        halves, is_swapped = np.split(node.numbers(0), 2, axis=-1), node.params[1]
        gate, up = reversed(halves) if is_swapped else halves
        return [node.by_rows(cls(), x=gate, y=up)]

    def misreadings(self, case: Case) -> dict[str, Case]:
        return {"has x and y swapped": case.having(x=case["y"], y=case.x), "negates y": case.having(y=-case["y"])}
