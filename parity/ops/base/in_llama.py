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
    has_cases_for_backends: ClassVar[bool] = True  # False where a backend's check of the op's nodes covers as much
    is_made_from_node: ClassVar[bool] = False  # its cases know nothing that the node's own definition does not

    @property
    def needs_reference(self) -> bool:
        """Whether it has many right answers, so that its arithmetic can only compare two of them."""
        return False

    def ggml_functions(self, path: str) -> Iterator[GgmlFunction]:
        """The exports that may compute it on this path. The first that a build has is the one that it uses."""
        return iter(())

    def ggml_graph(self, case: Case) -> Graph | None:
        """The graph that computes the case. None if only `ggml_functions` do."""
        return Graph(f"ggml_{self.op.name}", *(operand.role for operand in self.op.operands), *case.settings.values())

    def cpu_only(self, case: Case) -> str | None:
        """Why no other device is held to the case."""
        return None

    def unusual_size(self, case: Case) -> str | None:
        """A size of the case that no model has. A device may refuse it with an assertion, though it accepted the op."""
        return None

    def through(self, ggml: Ggml, path: str, case: Case) -> Array | None:
        """llama.cpp's output; None if the path cannot run the case."""
        return ggml.compute(path, case) if self.ggml_graph(case) else ggml.call(path, case)

    def of_node(self, node: TracedNode) -> list[Case]:
        """The cases whose outputs, one after another, are the traced node's. Raises NoKernel if there are none."""
        given = {name: node.float_param(place) for place, name in enumerate(self.op.settings)}
        return [node.by_rows(self.op, given, x=node.numbers(0))]

    def node_outputs(self, cases: Sequence[Case], values: Array) -> list[Array]:
        """Each case's output, from all that ggml wrote for them. It lays whole pieces one after another."""
        if not self.op.pieces:
            return list(values.reshape(len(cases), *cases[0].out_shape))
        (case,) = cases
        ends = np.cumsum([math.prod(piece.extents(case.sizes)) for piece in self.op.pieces])
        return [case.joined(np.split(values.ravel(), ends)[:-1])]

    def quick_values(self, case: Case) -> Array | None:
        """A large node's right values, for an op whose bound costs far more than they do. None for the others."""
        return None

    def node_data(self, cases: Sequence[Case], outputs: Sequence[Array]) -> Array:
        """The values that ggml would write for a node, from the outputs of its cases."""
        pieces = (piece for case, output in zip(cases, outputs, strict=True) for piece in case.split(output))
        return np.concatenate([piece.ravel() for piece in pieces])

    def libm_of(self, case: Case) -> tuple[str, ...]:
        """Those of the `libm` functions that llama.cpp calls on this case."""
        # llama.cpp has a polynomial for whole vectors, and calls expf only for what is left of a row.
        return tuple(name for name in self.libm if name != "expf" or case.k % WIDEST_VECTOR)

    def restatement(self, reference: Reference, case: Case) -> Restatement | None:
        """NumPy code that gives a pinned reference's bits on any case. The tests hold it to the dumps."""
        return None

    def runs_on(self, reference: Reference, case: Case) -> bool:
        """Whether that build and path can run the case at all."""
        return True

    @property
    def default_paths(self) -> tuple[str, ...]:
        """The paths whose bits pass when the user names no reference."""
        return "vec_dot", "chunk"

    def passing_paths(self, path: str) -> tuple[str, ...]:
        """The paths whose bits pass when `against` names this one."""
        return (path if path in self.paths else "vec_dot",)

    @property
    def is_slow_to_set_up(self) -> bool:
        """Whether llama.cpp takes long to prepare the op. If so, a dump records it once for the builds that share its
        code, and not under emulation."""
        return False

    @property
    def why_untimed(self) -> str | None:
        """Why `parity bench` leaves out this type of an op that it times."""
        return None
