"""Runs cases through a real llama.cpp."""

import numpy as np

from parity.arrays import Array, Bytes, as_bytes
from parity.formats.plain import F32
from parity.inputs.case import Case
from parity.inputs.decoder_case import DecoderCase
from parity.reference.ggml import Ggml, Traits
from parity.reference.live_decoder import run_decoder_case
from parity.reference.llama import LlamaBuild
from parity.reference.names import Fingerprint


class LiveBuild:
    """One build, started when first needed and again after ggml has aborted."""

    def __init__(self, build: LlamaBuild) -> None:
        self.build = build
        self._ggml: Ggml | None = None

    @property
    def ggml(self) -> Ggml:
        if self._ggml is None or not self._ggml.worker.alive:
            self._ggml = Ggml(self.build)
        return self._ggml

    @property
    def fingerprint(self) -> Fingerprint:
        return self.ggml.fingerprint

    def close(self) -> None:
        if self._ggml:
            self._ggml.worker.close()

    def run(self, path: str, case: Case) -> Array | None:
        """None if the path cannot run the case. Raises Crash if llama.cpp aborts."""
        traits = self.ggml.traits(case.op.format)
        if traits is None or case.undefined:
            return None
        if isinstance(case, DecoderCase):
            return case.canonical(run_decoder_case(self.ggml, case))
        output = RUNNERS[case.op.section](self.ggml, traits, path, case)
        return None if output is None else case.canonical(output)


def _activations(ggml: Ggml, traits: Traits, case: Case) -> Bytes | None:
    """x in the type that this library's dot product takes, which for F16 depends on the version."""
    target = traits.dot_format
    if target is case.op.activations and not case.floats_only:
        return case.x
    if target is None or case.x_float is None:
        return None
    if target is F32:
        return as_bytes(case.x_float)
    encoder = ggml.traits(target)
    return ggml.convert(encoder.from_float, case.x_float, target.row_bytes(case.k), case.k) if encoder else None


def _matmul(ggml: Ggml, traits: Traits, path: str, case: Case) -> Array | None:
    assert case.w is not None
    if path in ("batch", "repack"):
        if case.x_float is None:
            return None
        output = ggml.mul_mat(case.op.format, case.w, case.x_float, repack=path == "repack")
    else:
        generic = f"ggml_vec_dot_{case.op.format}_{traits.dot_format}_generic".lower()
        function, x = ggml.exported(generic) if path == "generic" else traits.vec_dot, _activations(ggml, traits, case)
        output = ggml.dots(function, case.w, x, case.k) if function and x is not None else None
    return output if output is None or case.bias is None else ggml.add(output, case.bias)


def _dequantize(ggml: Ggml, traits: Traits, path: str, case: Case) -> Array | None:
    return ggml.convert(traits.to_float, case.x, 4 * case.k, case.k).view(np.float32) if traits.to_float else None


def _quantize(ggml: Ggml, traits: Traits, path: str, case: Case) -> Array | None:
    fmt = case.op.format
    if path == "vec_dot" and traits.from_float:
        return ggml.convert(traits.from_float, case.x, fmt.row_bytes(case.k), case.k)
    return ggml.quantize_chunk(fmt, case.x, case.importance) if fmt.dot_type else None


RUNNERS = {"matmul": _matmul, "dequantize": _dequantize, "quantize": _quantize}
