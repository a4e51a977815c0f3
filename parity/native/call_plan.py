"""The buffers and calls that a case turns into, worked out without running the kernel."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from parity.arrays import Array
from parity.inputs.case import Case
from parity.inputs.decoder_case import DecoderCase
from parity.native.decoder_invoke import DecoderInvocation
from parity.native.invoke import Invocation, NativeSubject
from parity.native.placement import Buffer, Layout
from parity.native.process import Argument, Crash
from parity.native.signature import Call


@dataclass(frozen=True)
class Step:
    call: Call
    arguments: list[Argument]  # arrays broadcast against each other, one element a call
    returns: str = "q"
    stored_at: Argument | None = None  # where the result goes, for a kernel that returns it


@dataclass(frozen=True)
class CallPlan:
    buffers: dict[str, Buffer]
    steps: list[Step]
    result: str = "out"  # the buffer that ends up with the output
    transposed: bool = False


class _DryInvocation(Invocation):
    def __init__(self, subject: NativeSubject, case: Case, layout: Layout) -> None:
        self.steps: list[Step] = []
        kernel = subject.kernel
        with suppress(Crash):  # a size query that crashes is then the last step
            super().__init__(subject.library, kernel, case, subject.x_of(case), layout)
            stored_at = None if "out" in kernel.call.roles else self.values["out"]
            returns = "q" if stored_at is None else kernel.returns
            self.steps.append(Step(kernel.call, self.arguments(kernel.call), returns, stored_at))
        self.plan = CallPlan(self.buffers, self.steps, transposed=self._transposed)

    def _call(self, call: Call, returns: str = "q") -> Array:
        self.steps.append(Step(call, self.arguments(call), returns))
        is_size_query = call in (self.kernel.scratch, self.kernel.packed_size)
        return super()._call(call, returns) if is_size_query else np.empty(0)


def plan_calls(subject: NativeSubject, case: Case, layout: Layout) -> CallPlan:
    if not isinstance(case, DecoderCase):
        return _DryInvocation(subject, case, layout).plan
    laid_out, call = DecoderInvocation(subject.library, subject.kernel, case, layout), subject.kernel.call
    return CallPlan(laid_out.buffers, [Step(call, laid_out.arguments)], laid_out.result)
