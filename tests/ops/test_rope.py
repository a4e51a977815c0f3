"""Rope with YaRN, tables, sections, and queries and keys in one call."""

from pathlib import Path

import numpy as np
import pytest

import parity
from parity.inputs.noise import Noise
from parity.ops.base import CaseMaker, CSignature
from parity.ops.rope import MultiSectionRope, Rope
from parity.ops.rope.formulas import usual_formulas
from parity.reference.oracle import embedded_dump
from parity.subjects.manifest import parse_manifest
from tests.ops.rope_and_cache import assert_as_planted, checked, needs_the_dumps_libm, replayed


def calls(section, symbol, args, keys=""):
    def line(fault=None):
        first = "" if fault is None else f"{fault}.0, "
        return section, f'symbol = "{symbol}", args = "{first}{args}"{keys}'

    return line


YARN_ARGS = "freq_base, freq_scale, ext_factor, n_ctx_orig, beta_fast, beta_slow, truncate"
yarn = calls("rope", "yarn", f"x, k, position, dims, offset, {YARN_ARGS}", ', mode = "neox"')
by_rows = calls("rope", "by_rows", "x, cos, sin, tokens, heads, k")
one_head = calls("rope", "one_head", "x, cos, sin, k")
rotate_half = calls("rope", "rotate_half", "x, cos_full, sin_full, out, tokens, heads, k", ', mode = "neox"')
from_past = calls("rope", "from_past", "x, cos_table, sin_table, tokens, heads, k, n_past")
HEAD_MAJOR = ', axes = { x = "heads, tokens, k" }'
head_major = calls("rope", "head_major", "x, cos_table, sin_table, heads, tokens, k, n_past", HEAD_MAJOR)
complex_table = calls("rope", "complex_table", "x, cis_table, position, k, table_rows")
counted = calls("rope", "counted", "x, tokens, heads, k, n_past, freq_base")
with_keys = calls("rope_qk", "with_keys", "positions, x, y, cos_sin_table, tokens, heads, kv_heads, k, dims, mode")
SECTIONED_ARGS = "x, positions, sections, tokens, heads, k"
sectioned = calls("mrope", "sectioned", f"{SECTIONED_ARGS}, mode, freq_base")
vision = calls("mrope", "sectioned", f"{SECTIONED_ARGS}, 24, freq_base", ', mode = "vision"')
PLANTED = {
    "yarn": (*yarn(0), "rounding"),
    "no_magnitude": (*yarn(1), "wrong", "wrong-formula", "leaves out YaRN's magnitude"),
    "ramp_reversed": (*yarn(2), "wrong", "wrong-formula", "backwards"),
    "ramp_by_element": (*yarn(3), "wrong", "wrong-formula", "its element's index"),
    "no_yarn": (*yarn(4), "wrong", "setting", "leaves out YaRN"),
    "never_truncates": (*yarn(5), "wrong", "setting", "fractional"),
    "no_offset": (*yarn(6), "wrong", "setting", "whatever the offset"),
    "magnitude_always": (*yarn(7), "wrong", "wrong-formula", "even where ext_factor is 0"),
    "late_ramp": (*yarn(8), "wrong"),
    "by_rows": (*by_rows(0), "exact"),
    "swapped": (*by_rows(1), "wrong", "wrong-formula", "the sine for the cosine"),
    "overwrites": (*by_rows(4), "wrong", "wrong-formula", "the first one's new value"),
    "one_head": (*one_head(), "exact"),
    "rotate_half": (*rotate_half(), "exact"),
    "from_past": (*from_past(0), "exact"),
    "head_major": (*head_major(), "exact"),
    "one_late": (*from_past(2), "wrong", "operand", "positions +1"),
    "no_past": (*from_past(3), "wrong", "operand", "counts 0, 1, 2"),
    "complex_table": (*complex_table(), "exact"),
    "counted": (*counted(0), "rounding"),
    "one_position": (*counted(5), "wrong", "operand", "the first one's position"),
    "with_keys": (*with_keys(0), "exact"),
    "no_keys": (*with_keys(1), "wrong", "operand", "leaves y as it was"),
    "keys_for_each_query": (*with_keys(2), "wrong", "operand", "once for each head of x"),
    "sectioned": (*sectioned(0), "rounding"),
    "vision": (*vision(0), "rounding"),
    "first_for_fourth": (*sectioned(1), "wrong", "operand", "in place of the fourth"),
    "never_interleaves": (*sectioned(2), "wrong", "setting", "one after another"),
    "no_restart": (*vision(3), "wrong", "wrong-formula", "does not start each section"),
    "by_token": (*sectioned(4), "wrong", "operand", "[tokens, 4]"),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return checked(tmp_path_factory.mktemp("rope"), "rope.c", PLANTED)


@needs_the_dumps_libm
@pytest.mark.parametrize("name", PLANTED)
def test_planted_kernels(results, name):
    assert_as_planted(results[name], *PLANTED[name][2:])


@needs_the_dumps_libm
@pytest.mark.parametrize("op", [Rope(), MultiSectionRope()], ids=str)
def test_the_first_formula_and_so_the_tables_have_x64s_bits(op):
    formula = next(usual_formulas()).apply
    for case in CaseMaker.of(op).cases(Noise(str(op))):
        recorded = next(it for by, it in embedded_dump().outputs_for(case).items() if by.build == "x64")
        assert formula(case).tobytes() == recorded.values(case).tobytes(), case.name


def as_transformers(x, y, cos_full, sin_full):
    def rotated(heads):
        first, second = np.split(heads, 2, axis=-1)
        return heads * cos_full[:, None] + np.concatenate([-second, first], axis=-1) * sin_full[:, None]

    return rotated(x), rotated(y)


def as_complex(x, cis_table, n_past):
    return (x.view(np.complex64) * cis_table.view(np.complex64)[n_past : n_past + len(x), None]).view(np.float32)


@needs_the_dumps_libm
def test_python_functions_get_tables():
    (result,) = parity.check_function(as_transformers, op="rope_qk", settings={"mode": "neox"}).results
    assert result.verdict == "exact"
    (result,) = parity.check_function(as_complex, op="rope").results
    assert result.verdict in ("exact", "rounding")  # NumPy fuses a complex product on some CPUs


def test_sections_that_share_a_position_are_plain_rope():
    op = MultiSectionRope()
    case = next(it for it in CaseMaker.of(op).cases(Noise("")) if it.name == "interleaved-quarter")
    c_signature = CSignature.of(op)
    assert c_signature.equivalent(case) is None
    text = case.having(positions=np.array([[7], [7], [7], [0]], np.int32))
    plain = c_signature.equivalent(text)
    assert plain.op == Rope()
    assert np.array_equal(plain.op.arithmetic(plain).exact, op.arithmetic(text).exact)


@pytest.mark.parametrize(
    ("section", "args", "message"),
    [
        ("rope", "x, cos, k", "both 'cos' and 'sin'"),
        ("rope", "x, cos_table, sin_table, k", "must have 'positions' or 'position'"),
        ("rope", "x, cos, sin, position, k", "is 'cos_table'"),
        ("rope", "x, n_past, k", "use 'position'"),
        ("rope", "x, position, k, offset", "needs 'dims'"),
        ("rope", "x, position, k, table_rows", "needs a table"),
        ("rope_qk", "x, y, out, position, heads, k", "both 'out' and 'y_out'"),
        ("mrope", "x, positions, k", "must have 'tokens'"),
    ],
)
def test_a_bad_manifest_line(section, args, message):
    with pytest.raises(parity.ParityError, match=message):
        parse_manifest({section: {"mine": {"args": args}}}, Path("mine.toml"))


@needs_the_dumps_libm
def test_kernels_with_tables_serve_a_replay(tmp_path):
    verdicts = dict.fromkeys(("by_rows", "from_past", "complex_table", "with_keys"), "exact") | {"no_keys": "wrong"}
    assert replayed(tmp_path, "rope.c", {name: PLANTED[name] for name in verdicts}) == verdicts
