"""x * y"""

import numpy as np

from parity.ops.add import Elementwise
from parity.ops.base import Case, Spelling, TracedNode


class Mul(Elementwise):
    name = "mul"
    function = np.multiply
    nodes = ("MUL", "SCALE")
    spellings = (Spelling(name, "mul", "x, y, out, k", precedence=9),)

    @classmethod
    def of_node(cls, node: TracedNode) -> list[Case]:
        if node.op != "SCALE":
            return super().of_node(node)
        node.refuse(node.float_param(1), "with a bias")
        x = node.numbers(0)
        return [node.by_rows(cls(), x=x, y=np.full_like(x, node.float_param(0)))]
