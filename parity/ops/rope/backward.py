"""Rope the other way round, by which DeepSeek V4 takes the rotation off its attention's output."""

from collections.abc import Iterator
from typing import ClassVar

from parity.formats import Format
from parity.inputs.noise import Noise
from parity.ops.base import Arithmetic, Case, Diagnostics, Graph, KnownFaults, Rewrite, misreadings
from parity.ops.rope.plain import Rope, RopeCases, RopeInLlama
from parity.ops.rope.rotation import Rotation, rope_graph


def _opposite(case: Case) -> Case:
    return case.having(positions=-case["positions"])


class RopeBack(Rotation):
    """An op of its own, since a kernel of rope need not take negative positions."""

    name = "rope_back"
    operands = tuple(operand for operand in Rope.operands if operand.role in ("x", "positions", "factors"))
    settings: ClassVar = {name: Rope.settings[name] for name in Rope.settings if name not in ("n_past", "table_rows")}

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        return super().arithmetic(_opposite(case))


class RopeBackCases(RopeCases, of=RopeBack):
    def cases(self, noise: Noise) -> Iterator[Case]:
        return (case for case in super().cases(noise) if "n_past" not in case.given)


class RopeBackInLlama(RopeInLlama, of=RopeBack):
    nodes = ("ROPE_BACK",)
    has_cases_for_backends = False

    def ggml_graph(self, case: Case) -> Graph:
        return rope_graph(case, "ggml_rope_ext_back", "x", "positions", "factors", case.settings["dims"])


class RopeBackFaults(KnownFaults, of=RopeBack):
    def own_faults(self, case: Case) -> Iterator[Rewrite]:
        return misreadings({"rotates forwards": _opposite})


class RopeBackDiagnostics(Diagnostics, of=RopeBack):
    """The usual experiments, in place of those that assume a forward rotation."""
