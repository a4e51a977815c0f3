"""The activations, their gated forms and the small ops: planted faults, sound twins, and gate and up in one buffer."""

import platform
import subprocess
from pathlib import Path

import pytest

import parity
from parity.init.names import Name
from parity.locate import KERNELS
from parity.native.compile import host_compiler
from parity.native.targets import HOST_ARCH
from parity.subjects.manifest import parse_manifest

HERE = Path(__file__).parent
FLAGS = ("-O1", "-ffp-contract=off")
ONE, TWO = "x, out, k", "x, y, out, k"
SCALE, CLAMP, OAI, L2 = f"{ONE}, scale, shift", f"{ONE}, min, max", f"{TWO}, alpha, limit", f"{ONE}, eps"
STRIDED = "{0}, out, rows, k, {0}_stride_blocks".format

# By name, which is the symbol up to any `/`: its section, its args, and its verdict, cause and words.
PLANTED = {
    "gelu_twin": ("gelu", ONE, "rounding"),
    "gelu_lost_zero": ("gelu", ONE, "wrong", "wrong-formula", "has 0.44715 in place of 0.044715"),
    "gelu_swapped_digits": ("gelu", ONE, "approximate", "wrong-formula", "in place of 0.044715"),
    "gelu_outer": ("gelu", ONE, "wrong", "wrong-formula", "for sqrt(2 / pi)"),
    "gelu_table_typo": ("gelu", ONE, "wrong", "wrong-formula", "has 0.447"),
    "gelu_overflow": ("gelu", ONE, "wrong", "not-stabilized", "gives NaN where exp overflows"),
    "gelu_saturates": ("gelu", ONE, "wrong", "value-dependent", "wrong further out"),
    "gelu_is_quick": ("gelu", ONE, "wrong", "wrong-formula", "computes quick GELU"),
    "gelu_erf_twin": ("gelu_erf", ONE, "rounding"),
    "gelu_erf_unscaled": ("gelu_erf", ONE, "wrong", "wrong-formula", "has 1 in place of 0.7071068"),
    "gelu_erf_is_tanh": ("gelu_erf", ONE, "approximate", "coarse-exp", "is its tanh form"),
    "gelu_quick_twin": ("gelu_quick", ONE, "rounding"),
    "gelu_quick_table": ("gelu_quick", ONE, "approximate", "other-formula", "F16 table"),
    "gelu_quick_inf": ("gelu_quick", ONE, "wrong", "not-stabilized"),
    "gelu_quick_typo": ("gelu_quick", ONE, "wrong", "wrong-formula", "has 1.072 in place of 1.702"),
    "gelu_quick_short": ("gelu_quick", ONE, "approximate", "wrong-formula", "has 1.7 in place of 1.702"),
    "sigmoid_twin": ("sigmoid", ONE, "rounding"),
    "sigmoid_overflow": ("sigmoid", ONE, "wrong", "not-stabilized", "gives NaN"),
    "sigmoid_is_silu": ("sigmoid", ONE, "wrong", "wrong-formula", "computes SiLU"),
    "tanh_twin": ("tanh", ONE, "rounding", "other-formula", "1 - 2 / (expf(2 x) + 1)"),
    "tanh_overflow": ("tanh", ONE, "wrong", "not-stabilized", "gives NaN"),
    "softplus_twin": ("softplus", ONE, "rounding", "other-formula", "logf(1 + expf(x))"),
    "softplus_overflow": ("softplus", ONE, "wrong", "not-stabilized", "gives Inf"),
    "exp_twin": ("exp", ONE, "rounding"),
    "exp_base_2": ("exp", ONE, "wrong", "wrong-formula", "computes 2^x"),
    "relu_twin": ("relu", ONE, "exact"),
    "relu_six": ("relu", ONE, "wrong", "wrong-formula", "ReLU6"),
    "neg_twin": ("neg", ONE, "rounding", "signed-zero"),
    "neg_sets_sign": ("neg", ONE, "wrong", "wrong-formula", "sets the sign bit"),
    "sqr_twin": ("sqr", ONE, "exact"),
    "sqr_is_root": ("sqr", ONE, "wrong", "wrong-formula", "square root"),
    "sqrt_twin": ("sqrt", ONE, "rounding"),
    "sqrt_reciprocal": ("sqrt", ONE, "wrong", "wrong-formula", "1 / sqrt(x)"),
    "scale_twin": ("scale", SCALE, "exact"),  # as the builds with FMA
    "scale_shifts_first": ("scale", SCALE, "wrong", "wrong-formula", "adds the shift before"),
    "scale_no_shift": ("scale", SCALE, "wrong", "setting", "as if shift were 0"),
    "clamp_twin": ("clamp", CLAMP, "exact"),
    "clamp_no_top": ("clamp", CLAMP, "wrong", "setting", "as if max were inf"),
    "sub_twin": ("sub", TWO, "exact"),
    "sub_reversed": ("sub", TWO, "wrong", "operand", "x and y swapped"),
    "div_twin": ("div", TWO, "rounding", "other-formula", "multiplies by 1 / y"),
    "div_estimated": ("div", TWO, "approximate", "coarse-division"),
    "div_reversed": ("div", TWO, "wrong", "operand", "x and y swapped"),
    "l2_twin": ("l2_norm", L2, "rounding", "other-formula", "in float32, left to right and divides"),
    "l2_eps_inside": ("l2_norm", L2, "wrong", "wrong-formula", "adds eps under the square root"),
    "geglu_twin": ("geglu", TWO, "rounding"),
    "geglu_lost_zero": ("geglu", TWO, "wrong", "wrong-formula", "has 0.44715 in place of 0.044715"),
    "geglu_is_swiglu": ("geglu", TWO, "wrong", "wrong-formula", "computes SiLU"),
    "geglu_erf_twin": ("geglu_erf", TWO, "rounding"),
    "geglu_erf_ungated": ("geglu_erf", TWO, "wrong", "wrong-formula", "leaves out the factor y"),
    "geglu_quick_twin": ("geglu_quick", TWO, "rounding"),
    "geglu_quick_swapped": ("geglu_quick", TWO, "wrong", "operand", "x and y swapped"),
    "reglu_twin": ("reglu", TWO, "rounding", "signed-zero"),
    "reglu_adds": ("reglu", TWO, "wrong", "wrong-formula", "adds y"),
    "oai_twin": ("swiglu_oai", OAI, "rounding"),
    "oai_no_one": ("swiglu_oai", OAI, "wrong", "wrong-formula", "does not add 1"),
    "oai_gate_floor": ("swiglu_oai", OAI, "wrong", "wrong-formula", "clamps the gate below too"),
    "oai_no_alpha": ("swiglu_oai", OAI, "wrong", "setting", "as if alpha were 1"),
    "clamped_twin": ("swiglu_clamp", TWO, "rounding"),
    "clamped_afterwards": ("swiglu_clamp", TWO, "approximate", "wrong-formula", "after its activation"),
    "clamped_one_side": ("swiglu_clamp", f"{TWO}, limit", "wrong", "wrong-formula", "clamps y only above"),
    "halves": ("swiglu", STRIDED("gate_up"), "rounding"),
    "halves/swapped": ("swiglu", STRIDED("up_gate"), "wrong", "operand", "the other way round"),
    "halves/of-pairs": ("swiglu", STRIDED("gate_up_pairs"), "wrong", "operand", "gate_up_pairs as if it were gate_up"),
    "halves_of_all": ("swiglu", "gate_up, out, rows, k", "wrong", "operand", "splits the whole of gate_up"),
    "pairs": ("swiglu_oai", "gate_up_pairs, out, width", "rounding"),
    "pairs/swapped": ("swiglu_oai", "up_gate_pairs, out, width", "wrong", "operand", "the other way round"),
    "pairs/of-halves": ("swiglu_oai", "gate_up, out, width", "wrong", "operand", "gate_up as if it were gate_up_pairs"),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("activations")
    command = [*host_compiler(), *FLAGS, "-shared", "-fPIC", HERE / "activations.c", "-lm", "-o", folder / "mine.so"]
    subprocess.run(command, check=True)
    lines = ['builds.mine = "mine.so"']
    for name, (section, args, *_) in PLANTED.items():
        limit = ", limit = 7" * (section == "swiglu_clamp" and "limit" not in args)
        lines.append(f'{section}."{name}" = {{ symbol = "{name.partition("/")[0]}", args = "{args}"{limit} }}')
    (folder / "mine.toml").write_text("\n".join(lines))
    return {it.kernel: it for it in parity.check(kernels=folder / "mine.toml").results}


@pytest.mark.parametrize("name", PLANTED)
def test_planted(name, results):
    result, (verdict, cause, words) = results[name], (*PLANTED[name][2:], None, None)[:3]
    if result.cause == "libm-differs":
        pytest.skip(result.detail)
    assert (result.verdict, result.cause) == (verdict, cause or result.cause), result.detail
    assert (words or "") in result.detail
    assert verdict != "rounding" or result.cause != "wrong-formula"


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("gate_up, k", "must have 'out'"),
        ("gate_up, y, out, k", "cannot have 'y'"),
        ("gate_up, up_gate, out, k", "cannot have 'up_gate'"),
        ("gate_up, out", "must have 'k'"),
    ],
)
def test_one_buffer_misdescribed(args, words):
    with pytest.raises(parity.ParityError, match=words):
        parse_manifest({"geglu": {"mine": {"args": args}}}, Path("mine.toml"))


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("gelu_tanh_f32", "gelu"),
        ("gelu_erf", "gelu_erf"),
        ("quick_gelu", "gelu_quick"),
        ("gelu_and_mul", "geglu"),
        ("geglu_quick", "geglu_quick"),
        ("swiglu_oai", "swiglu_oai"),
        ("clamped_swiglu", "swiglu_clamp"),
        ("vec_scale_f32", "scale"),
        ("exp_avx2", "exp"),
        ("l2norm", "l2_norm"),
        ("get_scale_min_k4", None),
        ("leaky_relu", None),
        ("log_sum_exp", None),
    ],
)
def test_spellings(name, op):
    assert next((it.op.name for it in Name.of(name).resemblances()), None) == op


def has_fdlibm():
    library, version = platform.libc_ver()
    return library == "glibc" and tuple(map(int, version.split("."))) < (2, 41)


@pytest.mark.skipif(HOST_ARCH != "x86_64" or not has_fdlibm(), reason="needs x86-64 with a glibc before 2.41")
def test_the_unfused_functions_are_those_of_x86_64(tmp_path):
    command = [*host_compiler(), *FLAGS, f"-I{KERNELS}", HERE / "activations_libm.c", "-lm", "-o", tmp_path / "count"]
    subprocess.run(command, check=True)
    tried, *unlike = map(int, subprocess.check_output([tmp_path / "count", "1009"]).split())
    assert (tried, unlike) == (2**32 // 1009 + 1, [0, 0, 0, 0])
