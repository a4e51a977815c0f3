"""The Walsh-Hadamard transform over sqrt(k), by which llama.cpp rotates Q, K and V around a quantized cache."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np

from parity.arrays import Array
from parity.formats import F32, Format
from parity.inputs.noise import Noise
from parity.inputs.real import real_activations
from parity.numeric.bounded import ULP, UNDERFLOW
from parity.ops.base import (
    Arithmetic,
    Case,
    CaseMaker,
    Estimate,
    Graph,
    InLlama,
    KnownFaults,
    Op,
    Reference,
    Rewrite,
    Sizes,
    TracedNode,
    sound_formulas,
    wrong_formulas,
)
from parity.ops.base.ggml import PRECISION_HINTS
from parity.ops.base.in_llama import Restatement

HADAMARD_HINT = 1  # ggml marks such a MUL_MAT, and then never reads its matrix


def _butterflies(x: Array, stages: slice = slice(None)) -> Array:
    """Each stage makes (u + v, u - v) of the elements a distance apart: 1, then 2, then 4, ..."""
    rows, k = x.shape
    for distance in (1 << stage for stage in range(k.bit_length() - 1)[stages]):
        u, v = np.split(x.reshape(rows, -1, 2, distance), 2, axis=2)
        x = np.concatenate([u + v, u - v], axis=2).reshape(rows, k)
    return x


def _scale(case: Case) -> np.float32:
    return np.float32(1 / np.sqrt(np.float32(case.k)))


def _as_llama_cpp(case: Case) -> Array:
    return _butterflies(case.x * _scale(case))


def _exact(case: Case, stages: slice = slice(None)) -> Array:
    return _butterflies(case.doubles("x"), stages) / math.sqrt(case.k)


class Hadamard(Op):
    name = "hadamard"

    def is_valid(self, case: Case) -> bool:
        return case.k.bit_count() == 1

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        # Each output is a signed sum of all k scaled inputs, which a product with the matrix adds one by one.
        sizes = np.abs(case.doubles("x")).sum(axis=1, keepdims=True) / math.sqrt(case.k)
        return Estimate(_exact(case), np.broadcast_to(sizes * (case.k + 4) * ULP + UNDERFLOW, case.x.shape))


class HadamardCases(CaseMaker, of=Hadamard):
    largest: ClassVar = {"rows": 65_536, "k": 1024}
    model_shapes = ((32, 128), (4096, 128), (16384, 64), (268, 256), (512, 512))

    def cases(self, noise: Noise) -> Iterator[Case]:
        yield self.op.case("real", x=real_activations(2, 576).reshape(-1, 64))
        for k in (2, 4, 8, 32, 128, 512):
            yield replace(self.op.case(f"length-{k}", x=noise.floats(3, k)), probed=k == 32)

    def fitted(self, sizes: Sizes) -> Sizes:
        return {**sizes, "k": 1 << sizes["k"].bit_length() - 1}

    def k_step(self, case: Case, x_format: Format | None) -> int:
        return case.k


class HadamardInLlama(InLlama, of=Hadamard):
    nodes = ("MUL_MAT",)

    def restatement(self, reference: Reference, case: Case) -> Restatement:
        return _as_llama_cpp

    def cpu_only(self, case: Case) -> str:
        return "its graph leaves out a matrix that only the CPU is known to do without"

    def ggml_graph(self, case: Case) -> Graph:
        matrix = Graph("ggml_new_tensor_2d", F32.id, case.k, case.k)
        return Graph("ggml_mul_mat", matrix, "x").then("ggml_mul_mat_set_hint", HADAMARD_HINT)

    def of_node(self, node: TracedNode) -> list[Case]:
        node.refuse(node.int_param(1) != HADAMARD_HINT, f"with the hint {node.int_param(1)}")
        node.ignore(params=PRECISION_HINTS, sources=[0])  # the hint says what the matrix holds
        return [node.by_rows(self.op, x=node.numbers(1))]


class HadamardFaults(KnownFaults, of=Hadamard):
    def own_faults(self, case: Case) -> Iterator[Rewrite]:
        yield from wrong_formulas(
            {
                "does not divide by sqrt(k)": lambda case: _exact(case) * math.sqrt(case.k),
                "divides by k, not by sqrt(k)": lambda case: _exact(case) / math.sqrt(case.k),
                "leaves out the last stage": lambda case: _exact(case, slice(-1)),
                "leaves out the first stage": lambda case: _exact(case, slice(1, None)),
            }
        )
        yield from sound_formulas(
            {
                "scales after the butterflies, where llama.cpp scales first": lambda case: (
                    _butterflies(case.x) * _scale(case)
                ),
                "pairs the furthest elements first, where llama.cpp pairs neighbours first": lambda case: _butterflies(
                    case.x * _scale(case), slice(None, None, -1)
                ),
            }
        )
