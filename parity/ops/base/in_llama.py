"""What an op is in llama.cpp: the paths and functions that compute it, its graph, and its nodes in a trace."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import numpy as np

from parity.arrays import Array
from parity.ops.base.ggml import Ggml, GgmlFunction, Graph, TracedNode
from parity.ops.base.op import Case
from parity.ops.base.part import OpPart
from parity.ops.base.references import Reference

Restatement = Callable[[Case], Array]  # hashable, and equal for references that compute alike
WIDEST_VECTOR = 16


class InLlama(OpPart):
    """By default an op is the graph `ggml_NAME(operands, settings)`, and its node has the settings as floats."""

    family: ClassVar[str] = "Decoder ops"  # its heading in the atlas
    rate_unit: ClassVar[str | None] = None  # set if `parity bench` times it
    paths: ClassVar[tuple[str, ...]] = ("vec_dot",)
    nodes: ClassVar[tuple[str, ...]] = ()  # ggml's names of the nodes that it computes
    libm: ClassVar[tuple[str, ...]] = ()  # the C library's functions on which its bits depend

    @property
    def needs_reference(self) -> bool:
        """Whether it has many right answers, so that its arithmetic can only compare two of them."""
        return False

    def ggml_functions(self, path: str) -> Iterator[GgmlFunction]:
        """The exports that may compute it on this path. The first that a build has is the one that it uses."""
        return iter(())

    def ggml_graph(self, case: Case) -> Graph | None:
        return Graph(f"ggml_{self.op.name}", *(it.role for it in self.op.operands), *case.settings.values())

    def cpu_only(self, case: Case) -> str | None:
        """Why no other device is held to the case."""
        return None

    def through(self, ggml: Ggml, path: str, case: Case) -> Array | None:
        """llama.cpp's output; None if the path cannot run the case."""
        return ggml.compute(path, case) if self.ggml_graph(case) else ggml.call(path, case)

    def of_node(self, node: TracedNode) -> list[Case]:
        """Their outputs, one after another, are the node's. Raises NoKernel."""
        given = {name: node.float_param(place) for place, name in enumerate(self.op.settings)}
        return [node.by_rows(self.op, given, x=node.numbers(0))]

    def node_outputs(self, cases: Sequence[Case], values: Array) -> list[Array]:
        """Each case's output, from all that ggml wrote for them. It lays whole pieces one after another."""
        if not self.op.pieces:
            return list(values.reshape(len(cases), *cases[0].out_shape))
        (case,) = cases
        ends = np.cumsum([math.prod(it.extents(case.sizes)) for it in self.op.pieces])
        return [case.joined(np.split(values.ravel(), ends)[:-1])]

    def node_data(self, cases: Sequence[Case], outputs: Sequence[Array]) -> Array:
        """The reverse."""
        pieces = (piece for case, output in zip(cases, outputs, strict=True) for piece in case.split(output))
        return np.concatenate([piece.ravel() for piece in pieces])

    def libm_of(self, case: Case) -> tuple[str, ...]:
        # llama.cpp has a polynomial for whole vectors, and calls expf only for what is left of a row.
        return tuple(name for name in self.libm if name != "expf" or case.k % WIDEST_VECTOR)

    def restatement(self, reference: Reference, case: Case) -> Restatement | None:
        """NumPy code that gives a pinned reference's bits on any case. The tests hold it to the dumps."""
        return None

    def runs_on(self, reference: Reference, case: Case) -> bool:
        return True

    @property
    def default_paths(self) -> tuple[str, ...]:
        """Those that pass when nothing is named."""
        return "vec_dot", "chunk"

    def passing_paths(self, path: str) -> tuple[str, ...]:
        """Those that pass when `against` names this one."""
        return (path if path in self.paths else "vec_dot",)

    @property
    def is_slow_to_set_up(self) -> bool:
        """Then a dump records it once for the builds that share its code, and not under emulation."""
        return False

    @property
    def why_untimed(self) -> str | None:
        return None
