"""The proof of the orders: each equals the real library's dump, on inputs that tell it from every other."""

from itertools import combinations

import numpy as np
import pytest

from parity.formats import by_name
from parity.ops import OPS, all_ops
from parity.ops.base import RECORDED_BUILDS, InLlama, Reference
from parity.ops.matmul.orders.builds import is_miscompiled
from parity.ops.suite import Suite
from parity.reference.dump import store
from parity.reference.oracle import Recorded, embedded_dump

WITH_ORDERS = [
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q8_0",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
]
RESTATED = [
    *(OPS["matmul"](by_name(name)) for name in WITH_ORDERS),
    *(op for op in all_ops() if op.name == "dequantize"),
    *(OPS["quantize"](by_name(name)) for name in ("Q8_0", "Q8_1", "Q8_K", "F16", "BF16")),
]
UNQUANTIZED = [OPS["matmul"](by_name(name)) for name in ("F32", "F16", "BF16")]


def follow(recipe, case):
    with np.errstate(all="ignore"):
        return case.canonical(recipe(case))


@pytest.mark.parametrize("op", RESTATED, ids=str)
def test_orders_give_the_recorded_bits(op):
    dump, recipes, outputs = embedded_dump(), {}, {}
    references = Recorded(dump).references(op)
    assert {reference.build for reference in references} == set(RECORDED_BUILDS)
    in_llama = InLlama.of(op)
    for case in Suite().cases(op):
        recorded, computed = dump.outputs_for(case), {}
        # The x86 vector kernels mishandle an activation of -128, and the orders do not copy that.
        for reference in [Reference("x64")] if case.name == "minus-128" else [] if case.undefined else references:
            recipe = in_llama.restatement(reference, case)
            is_excused = (reference.build, str(op)) == ("zen4", "quantize BF16")
            assert recipe is not None or is_excused or is_miscompiled(reference.build, op.format, case.k), reference
            assert in_llama.runs_on(reference, case) == (reference in recorded), (reference, case.name)
            if recipe is not None and reference in recorded:
                if recipe not in computed:
                    computed[recipe] = store(follow(recipe, case))
                assert computed[recipe] == recorded[reference], (reference, case.name)
                if not (case.floats_only or case.advisory):
                    recipes[reference] = recipe
                    outputs.setdefault(reference, {})[case.name] = recorded[reference]
    for one, other in combinations(recipes, 2):
        if recipes[one] != recipes[other]:
            shared = outputs[one].keys() & outputs[other].keys()
            assert any(outputs[one][name] != outputs[other][name] for name in shared), f"{one} and {other} look alike"


@pytest.mark.parametrize("op", UNQUANTIZED, ids=str)
def test_unquantized_orders_give_the_recorded_bits(op):
    outputs = []
    for case in Suite().cases(op):
        recorded, computed = embedded_dump().outputs_for(case), {}
        for reference in map(Reference, RECORDED_BUILDS):
            if (recipe := InLlama.of(op).restatement(reference, case)) is None:
                assert reference.build != "x64"
                assert case.k % 64 or (reference.build, op.format.name) == ("zen4", "BF16")
                continue
            if recipe not in computed:
                computed[recipe] = store(follow(recipe, case))
            assert computed[recipe] == recorded[reference], (reference, case.name)
        outputs.append(computed)
    for one, other in combinations(outputs[0], 2):
        assert any(it[one] != it[other] for it in outputs if {one, other} <= it.keys()), f"{one} and {other} look alike"


@pytest.mark.parametrize("op", [op for op in all_ops() if op not in RESTATED + UNQUANTIZED], ids=str)
def test_other_ops_are_recorded_and_any_order_gives_their_bits(op):
    for case in Suite().cases(op):
        assert case.undefined or Reference("x64") in embedded_dump().outputs_for(case), case.name
        assert "_" not in case.name or case.name in Suite().tensor_names
        computed = {}
        for reference, recorded in () if case.undefined or case.advisory else embedded_dump().outputs_for(case).items():
            if recipe := InLlama.of(op).restatement(reference, case):
                if recipe not in computed:
                    computed[recipe] = store(follow(recipe, case))
                assert computed[recipe] == recorded, (reference, case.name)


def test_repacked_paths_are_recorded():
    repacking = {
        it.build for it in Recorded(embedded_dump()).references(OPS["matmul"](by_name("Q4_K"))) if it.path == "repack"
    }
    assert repacking == {"haswell", "skylakex", "zen4", "neon-dotprod", "neon-i8mm", "sve-128", "sve-256"}


def test_the_grid_quantizers_are_recorded_for_every_build():
    for op in (op for op in all_ops() if InLlama.of(op).is_slow_to_set_up):
        assert {it.build for it in Recorded(embedded_dump()).references(op)} == set(RECORDED_BUILDS), op
