"""The experiments that find out why a kernel of an op is wrong, or why it has other bits."""

from collections.abc import Iterator
from typing import Any, ClassVar

from parity.formats import Format
from parity.ops.base.causes import Diagnosis
from parity.ops.base.fitting import EXPERIMENTS, misread_inputs, other_formula, other_inputs
from parity.ops.base.lab import Experiments, Lab
from parity.ops.base.op import Op
from parity.ops.base.part import OpPart
from parity.ops.base.read_back import IN_ONE_PATH, OF_OUTPUTS


class Diagnostics(OpPart):
    """By default a diagnosis tries the op's known faults, and fits its settings."""

    lab: ClassVar[type[Lab]] = Lab
    experiments: ClassVar[Experiments] = EXPERIMENTS  # for a wrong kernel
    # If those find nothing. These say what goes wrong, and leave open why.
    read_backs: ClassVar[Experiments] = {**IN_ONE_PATH, **OF_OUTPUTS}
    # For a kernel that also reads outside a buffer.
    overrun_experiments: ClassVar[Experiments] = {"its operands": other_inputs, "misread operands": misread_inputs}

    def explain_sound(self, lab: Any) -> Diagnosis | None:
        """Why a kernel that is `rounding` or `approximate` has other bits."""
        return other_formula(lab)

    def amend(self, lab: Any, found: Diagnosis) -> Diagnosis:
        """The diagnosis, with whatever else is worth saying about such a kernel."""
        return found

    def other_types(self, x_format: Format | None) -> Iterator[tuple[str, Op, Format | None]]:
        """What a manifest line may have been meant to say, as its words, its op and its format of x."""
        return iter(())
