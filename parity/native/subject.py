"""A kernel under test, whatever it is written in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from parity.arrays import Array, Bytes
from parity.formats.activations import encode_activations
from parity.inputs.case import Case
from parity.inputs.decoder_case import DecoderCase
from parity.native.isa import Ran
from parity.native.libm import probe_libm
from parity.native.manifest import Kernel
from parity.native.placement import Buffer, Layout

GUARDED = Layout()


@dataclass(frozen=True)
class Fault:
    """Something that a kernel did, besides computing."""

    kind: str  # a signal's name, exit, timeout, trespass, float-mode, exception or shape
    what: str


@dataclass(frozen=True)
class Outcome:
    output: Array | None
    fault: Fault | None = None


def fault_after(buffers: Iterable[Buffer], float_mode: str | None) -> Fault | None:
    """Of a call that returned."""
    for buffer in buffers:
        if what := buffer.trespass():
            return Fault("trespass", what)
    return Fault("float-mode", f"left the floating-point mode changed: {float_mode}") if float_mode else None


class Subject(ABC):
    kernel: Kernel
    build: str
    ran: Ran

    @property
    def has_bias(self) -> bool:
        return "bias" in self.kernel.call.roles

    @property
    def roles(self) -> frozenset[str]:
        return self.kernel.call.roles

    @property
    def libm(self) -> dict[str, str]:
        return probe_libm()

    def takes(self, case: Case) -> bool:
        return self.kernel.takes(case)

    def x_of(self, case: Case) -> Array:
        """The case's x, in the type that the kernel takes."""
        x = self.kernel.x
        if x is None or x is case.op.activations:
            return case.x
        assert case.x_float is not None
        return encode_activations(x, case.x_float)

    @abstractmethod
    def run(self, case: Case, layout: Layout = GUARDED) -> Outcome: ...


class PythonSubject(Subject):
    """`function(w, x)` for a matmul and `function(x)` otherwise, on NumPy arrays, in this process.

    An op of the decoder passes its other operands and its settings as keywords, named after their roles."""

    def __init__(self, kernel: Kernel, function: Callable[..., ArrayLike]) -> None:
        self.kernel, self.build, self.ran, self._function = kernel, "python", "native", function

    def run(self, case: Case, layout: Layout = GUARDED) -> Outcome:
        x: Array | Bytes = self.x_of(case)
        if self.kernel.x and self.kernel.x.name in ("F32", "F16"):
            x = x.view(self.kernel.x.dtype["value"])
        originals = [array for array in (case.w, x) if array is not None]
        inputs = [array.copy() for array in originals]
        keywords = case.keywords if isinstance(case, DecoderCase) else {}
        try:
            with np.errstate(all="ignore"):
                output = np.array(self._function(*inputs, **keywords), order="C", copy=None)
        except (Exception, SystemExit) as error:
            return Outcome(None, Fault("exception", f"raised {error!r}"))
        if x.ndim > 2 and output.shape == x.shape:
            output = output.reshape(case.out_shape)
        if (output.shape, output.dtype) != (case.out_shape, case.out_dtype):
            what = f"returned {output.dtype} {output.shape}, not {case.out_dtype} {case.out_shape}"
            return Outcome(None, Fault("shape", what))
        if any(given.tobytes() != original.tobytes() for given, original in zip(inputs, originals, strict=True)):
            return Outcome(output, Fault("trespass", "changed its input"))
        return Outcome(output.copy())
