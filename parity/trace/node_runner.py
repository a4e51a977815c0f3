"""Runs one node through kernels: isolated, on llama.cpp's own inputs, and chained, on earlier kernels' outputs.

For as long as the chain has llama.cpp's bits the two have the same inputs, and one run serves both.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from parity.arrays import Array, Bytes
from parity.formats import Activation
from parity.formats.activations import encode_activations
from parity.formats.plain import F32
from parity.inputs.case import Case, Op
from parity.judge.result import worst
from parity.native.subject import Subject
from parity.reference.orders import BUILDS, quantizer_rounding
from parity.trace.graph import Fingerprint, Node
from parity.trace.lowering import cases_of, node_data, recorded_outputs
from parity.trace.memory import Memory
from parity.trace.node_judge import NodeTally
from parity.trace.replay_result import GuiltyNode, Place
from parity.trace.suppliers import Suppliers


class Crashed(Exception):
    """The named kernel has crashed, and is not called again."""


def _quantizer_case(matmul: Case) -> Case:
    assert matmul.x_float is not None
    return Case(Op("quantize", matmul.op.activations), matmul.name, matmul.x_float)


class NodeRunner:
    def __init__(self, suppliers: Suppliers, fingerprint: Fingerprint) -> None:
        self._suppliers, self._fingerprint = suppliers, fingerprint
        self.tallies: dict[Subject, NodeTally] = {}
        self.guilty: list[GuiltyNode] = []

    def run(self, place: Place, node: Node, recorded: Memory, chained: Memory | None) -> Bytes:
        """The node's output in the chain. Without `chained`, its sources there are the recorded ones."""
        cases = cases_of(node, recorded, str(place))
        kernels = self._suppliers.of(cases[0])
        quantizers, inputs_alike = self._quantizers(cases[0], kernels[0]), chained is None
        if cases[0].w is not None and cases[0].op.activations is not F32:
            for index, case in enumerate(cases):
                x, quantized_alike = self._quantize(place, quantizers, _quantizer_case(case))
                cases[index], inputs_alike = replace(case, x=x), inputs_alike and quantized_alike
        wanted = recorded_outputs(node, cases)
        outputs, *_ = [self._isolated(place, kernel, cases, wanted) for kernel in kernels]
        if outputs is None or not inputs_alike:
            cases = cases_of(node, chained or recorded, str(place))
            if quantizers:
                cases = [replace(it, x=self._output(place, quantizers[0], _quantizer_case(it))) for it in cases]
            outputs = [self._output(place, kernels[0], case) for case in cases]
        return node_data(node, cases, outputs)

    def _quantizers(self, case: Case, kernel: Subject) -> list[Subject]:
        takes_quantized = case.w is not None and kernel.kernel.x is case.op.activations is not F32
        return self._suppliers.of(_quantizer_case(case)) if takes_quantized else []

    def _quantize(self, place: Place, quantizers: Sequence[Subject], case: Case) -> tuple[Bytes, bool]:
        """What llama.cpp made of a matmul's floats, and whether the chain's quantizer makes the same."""
        fmt, build = case.op.format, self._fingerprint.build
        if isinstance(fmt, Activation):
            roundings = (quantizer_rounding(build, fmt),) if build in BUILDS else fmt.roundings
            candidates = [fmt.quantize(case.x, rounding) for rounding in roundings]
        else:
            candidates = [encode_activations(fmt, case.x)]
        made = [self._run(place, quantizer, case) for quantizer in quantizers]
        # An unnamed build may have any of llama.cpp's quantizers.
        equal = [it for it in candidates if made and made[0] is not None and np.array_equal(made[0], it)]
        want = (equal or candidates)[0]
        for quantizer, output in zip(quantizers, made, strict=True):
            if output is not None:
                self._judge(place, quantizer, [case], [output], [want])
        return want, bool(equal) or not quantizers

    def _isolated(
        self, place: Place, kernel: Subject, cases: Sequence[Case], wanted: Sequence[Array]
    ) -> list[Array] | None:
        outputs = [output for case in cases if (output := self._run(place, kernel, case)) is not None]
        if len(outputs) < len(cases):
            return None
        self._judge(place, kernel, cases, outputs, wanted)
        return outputs

    def _judge(
        self, place: Place, kernel: Subject, cases: Sequence[Case], outputs: Sequence[Array], wanted: Sequence[Array]
    ) -> None:
        verdicts, counts = zip(*map(self.tallies[kernel].add, cases, outputs, wanted), strict=True)
        if any(counts):
            self.guilty.append(GuiltyNode(place, kernel.kernel.name, kernel.build, worst(verdicts), sum(counts)))

    def _output(self, place: Place, kernel: Subject, case: Case) -> Array:
        if (output := self._run(place, kernel, case)) is None:
            raise Crashed(kernel.kernel.name)
        return output

    def _run(self, place: Place, kernel: Subject, case: Case) -> Array | None:
        if kernel not in self.tallies:
            self.tallies[kernel] = NodeTally(kernel, self._fingerprint)
        tally = self.tallies[kernel]
        if tally.crashed:
            return None
        outcome = kernel.run(case)
        if outcome.fault and tally.add_fault(case, outcome.fault):
            self.guilty.append(GuiltyNode(place, kernel.kernel.name, kernel.build, tally.verdict, 0))
        return None if tally.crashed else outcome.output
