"""Products, biases and routing of a mixture of experts: planted faults get their causes, and sound kernels pass."""

import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import parity
from parity.formats import by_name
from parity.inputs.noise import Noise
from parity.jobs.replay.run import replay_trace
from parity.jobs.request import Request
from parity.locate import FIXTURES
from parity.native.compile import host_compiler
from parity.ops import OPS
from parity.ops.base import CaseMaker, InLlama, Reference
from parity.ops.experts.routing import generated_ids
from parity.reference.dump import store
from parity.reference.llama import find_llama
from parity.reference.oracle import embedded_dump
from parity.subjects.invocation import NativeSubject
from parity.subjects.library import Library
from parity.subjects.lineup import find_lineup
from parity.subjects.manifest import parse_manifest

TYPES = 'w = "Q8_0", x = "Q8_0"'
MOE = f'{TYPES}, args = "x, w, ids, out, tokens, used, x_rows, experts, rows, k"'
SORT, TOP = 'args = "x, out, k"', 'args = "x, out, k, top"'
# By section and name: the keys, the verdict, the cause, and words of the detail.
KERNELS = {
    "mul_mat_id.moe": (MOE, "exact", None, ""),
    "mul_mat_id.moe_down": (
        f'{TYPES}, args = "out, w, x, ids, used, rows, k, ith, nth", fixed = {{ x_rows = "used" }}',
        *("exact", None, ""),
    ),
    "mul_mat_id.moe_down_as_shared": (
        f'{TYPES}, symbol = "moe_down", args = "out, w, x, ids, used, rows, k, ith, nth"',
        *("crashed", "arguments", "a row of x for each slot"),
    ),
    "mul_mat_id.moe_two_of_eight": (
        'w = "Q8_0", x = "F32", args = "x, w, ids, out, tokens, rows, k", fixed = { used = 2, experts = 8 }',
        *("approximate", "activations-not-quantized", "multiplies by the floats"),
    ),
    "mul_mat_id.moe_in_double": (MOE, "rounding", "double-accumulation", "double"),
    "mul_mat_id.moe_unsigned": (MOE, "wrong", "unsigned-weights", ""),
    "mul_mat_id.moe_ids_transposed": (MOE, "wrong", "operand", "reads ids transposed"),
    "mul_mat_id.moe_slot_as_expert": (MOE, "wrong", "operand", "counts 0, 1, 2"),
    "mul_mat_id.moe_first_row": (MOE, "wrong", "operand", "first row of x"),
    "mul_mat_id.moe_stays_grouped": (MOE, "wrong", "misplaced-output", "grouped by expert"),
    "mul_mat_id.moe_first_match": (MOE, "wrong", "value-dependent", "one expert in two slots"),
    "mul_mat_id.moe_room_for_32": (MOE, "wrong", "length-limit", "takes 32 tokens for an expert"),
    "mul_mat_id.moe_stops_at_unused": (MOE, "wrong", "value-dependent", "after an unused one"),
    "mul_mat_id.moe_short_stride": (MOE, "wrong", "stride", "right for expert 0"),
    "mul_mat_id.moe_pairs_only": (MOE, "wrong", "tile-leftover", "2 tokens"),
    "add_id.add_bias": ('args = "x, bias, ids, used, k"', "exact", None, ""),
    "add_id.add_bias_of_first_token": ('args = "x, bias, ids, tokens, used, k"', "wrong", "operand", "first token"),
    "argsort.sort_by_ranks": ('args = "x, out, rows, k, order", limits = { k = 256 }', "exact", None, ""),
    "argsort.sort_ascending": (SORT, "wrong", "setting", "ascending order"),
    "argsort.sort_by_bits": (SORT, "wrong", "wrong-formula", "signed integers"),
    "argsort.sort_gives_ranks": (SORT, "wrong", "wrong-formula", "each element's rank"),
    "argsort.sort_without_ties": (SORT, "wrong", "value-dependent", "right without equal values"),
    "top_k.top_rising": (TOP, "exact", None, ""),
    "top_k.top_from_zero": (TOP, "wrong", "value-dependent", "not above 0"),
    "top_k.top_by_infinity": (TOP, "wrong", "value-dependent", "infinite"),
    "sum_rows.sum_in_float": ('args = "x, k"', "rounding", "other-formula", "in float32, left to right"),
    "sum_rows.sum_of_whole_steps": ('args = "x, k"', "wrong", "dropped-tail", "step of 8"),
    "sum_rows.sum_not_reset": ('args = "x, out, rows, k"', "wrong", "wrong-formula", "over into the next"),
    "get_rows.ids_through_floats": ('type = "I32", args = "x, index, out, k"', "wrong", "wrong-formula", "float"),
}


@pytest.fixture(scope="module")
def manifest_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    flags = ["-O1", "-ffp-contract=off", "-shared", "-fPIC", Path(__file__).with_name("experts.c"), "-lm"]
    subprocess.run([*host_compiler(), *flags, "-o", folder / "libmine.so"], check=True)

    def write(lines):
        text = "".join(f"{name} = {{ {keys} }}\n" for name, keys in lines.items())
        (folder / "mine.toml").write_text(f'{text}[builds]\nmine = "libmine.so"\n')
        return folder / "mine.toml"

    return write


@pytest.fixture(scope="module")
def results(manifest_of):
    report = parity.check(kernels=manifest_of({name: keys for name, (keys, *_) in KERNELS.items()}))
    return {it.kernel: it for it in report.results}


@pytest.mark.parametrize("name", KERNELS)
def test_verdict_and_cause(results, name):
    result, (_, verdict, cause, words) = results[name.partition(".")[2]], KERNELS[name]
    assert (result.verdict, result.cause) == (verdict, cause), result.detail
    assert words in result.detail
    assert result.generated or verdict in ("wrong", "crashed")


def test_faults_that_need_a_real_models_sizes(manifest_of):
    narrow = f"{MOE}, limits = {{ rows = 8, k = 32, tokens = 256, experts = 512, used = 8 }}"
    lines = dict.fromkeys(("mul_mat_id.moe_room_for_100", "mul_mat_id.moe_byte_ids"), narrow)
    room, byte_ids = parity.check(kernels=manifest_of(lines), effort="standard").results
    assert (room.verdict, byte_ids.verdict) == ("wrong", "wrong")
    assert "takes 100 tokens for an expert" in room.detail
    assert "right up to 256 experts" in byte_ids.detail


@pytest.mark.parametrize("turn", [0, 1])
@pytest.mark.parametrize(("tokens", "used", "experts"), [(1, 1, 2), (9, 4, 4), (512, 8, 128), (40, 1, 512)])
def test_generated_ids_are_a_routers(tokens, used, experts, turn):
    ids = generated_ids({"tokens": tokens, "used": used, "experts": experts}, turn)
    counts = np.bincount(ids.ravel())
    assert (len(counts), ids.shape) == (experts, (tokens, used))
    assert all(len(set(row)) == used for row in ids.tolist())
    assert counts[-2] == (0 if turn and used < experts else tokens - (used == 1))


@pytest.mark.parametrize("name", ["Q4_0", "Q8_0", "Q4_K", "MXFP4", "F16", "IQ3_S"])
def test_orders_and_bounds_hold_for_the_recorded_bits(name):
    op, restated = OPS["mul_mat_id"](by_name(name)), set()
    in_llama = InLlama.of(op)
    for case in CaseMaker.of(op).cases(Noise(str(op))):
        recorded, outputs = embedded_dump().outputs_for(case), {}
        assert recorded[Reference("x64")] == recorded[Reference("x64", "batch")]
        with np.errstate(all="ignore"):
            for reference, stored in recorded.items():
                if recipe := in_llama.restatement(reference, case):
                    assert in_llama.runs_on(reference, case)
                    outputs[recipe] = outputs[recipe] if recipe in outputs else case.canonical(recipe(case))
                    assert store(outputs[recipe]) == stored, (reference, case.name)
                    restated.add(str(reference))
            arithmetic = op.arithmetic(case)
            whole = (it.values(case) for it in set(recorded.values()) if it.is_whole)
            assert {arithmetic.judge(it).verdict for it in whole} <= {"rounding"}, case.name
    assert {"x64/batch", *["haswell/batch", "haswell/repack"] * (name in ("Q4_0", "Q4_K"))} <= restated


@pytest.mark.parametrize(
    ("got", "is_right"),
    [
        ([4, 0, 2], True),
        ([3, 4, 0], True),
        ([0, 2, 3], False),
        ([4, 0, 0], False),
        ([4, 0, 1], False),
        ([4, 0, 5], False),
    ],
)
def test_top_k_may_take_any_of_the_equal_values_but_none_for_a_larger(got, is_right):
    case = OPS["top_k"]().case("", {"top": 3}, x=np.array([[2, 1, 2, 2, 3]], np.float32))
    assert (case.op.arithmetic(case).judge(np.array([got], np.int32)).bad is None) == is_right


def test_a_kernel_must_know_the_rows_of_an_expert():
    keys = {"w": "Q8_0", "x": "Q8_0", "args": "x, w, ids, out, used, k"}
    with pytest.raises(parity.ParityError, match="must have 'rows'"):
        parse_manifest({"mul_mat_id": {"mine": keys}}, Path("mine.toml"))


def test_a_replay_gives_routed_products_to_plain_and_to_routed_kernels(manifest_of):
    lines = {
        "matmul.gemv_mxfp4": 'w = "MXFP4", x = "Q8_0", args = "w, x, out, rows, k"',
        "mul_mat_id.moe_mxfp4_first_row": MOE.replace("Q8_0", "MXFP4", 1),
    }
    request = Request.of(model=FIXTURES / "experts.gguf", kernels=manifest_of(lines))
    plain, routed, *_ = replay_trace(FIXTURES / "experts-trace.gguf", request).results
    assert [(it.kernel, it.verdict) for it in (plain, routed)] == [
        ("gemv_mxfp4", "exact"),
        ("moe_mxfp4_first_row", "wrong"),
    ]
    assert plain.values == routed.values


def hard_for_quicksort(k):
    """Rising and then falling, which takes a median of three deep enough for the heap to take over."""
    return np.minimum(np.arange(k), np.arange(k)[::-1])


def test_our_sorts_settle_ties_as_llama_cpp_does(pinned_llama):
    lineup, rng = find_lineup(None, ()), np.random.default_rng(0)
    (build,) = lineup.builds(["scalar"])
    with closing(find_llama(pinned_llama).builds["x64"].open()) as ggml, closing(Library(build, (), 10)) as ours:
        assert ggml.has_type(by_name("F32"))
        for k in (5, 16, 17, 128, 1000):
            x = np.vstack([rng.integers(0, levels, (4, k)) for levels in (1, 3, k)] + [hard_for_quicksort(k)])
            for name, given in [("argsort", {"order": it}) for it in (0, 1)] + [
                ("top_k", {"top": it}) for it in (1, 4, k)
            ]:
                case = OPS[name]().case("", given, x=x.astype(np.float32))
                kernel = next(it for it in lineup.kernels if it.op == case.op)
                assert np.array_equal(NativeSubject(kernel, ours).run(case).output, ggml.compute("vec_dot", case))
