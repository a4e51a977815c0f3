"""How far generated cases reach, and what the report says of that."""

import math
import os
from functools import cache
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

import parity
from parity.formats import Coded, by_name
from parity.formats.codebook import Codebook
from parity.generated.plan import Pools, Signature, plan
from parity.generated.sizes import EFFORTS
from parity.inputs.noise import Noise
from parity.ops import OPS
from parity.ops.base import ROOMY, CaseMaker, written_out
from parity.report.summary import summary_lines
from parity.subjects.invocation import Invocation
from tests.generated.libraries import HERE

SWEPT = [
    pytest.param(OPS[name](fmt), id=f"{name}-{fmt}")
    for name in ("matmul", "dequantize", "get_rows")
    for fmt in OPS[name].formats
    if isinstance(fmt, Coded | Codebook)
]


@cache
def planned(name, type_name, effort="standard", **limits):
    op = OPS[name](by_name(type_name))
    signature = Signature(
        CaseMaker.of(op).k_unit(None), frozenset({*op.axes, "bias", "ith"}), (), tuple(limits.items()), True
    )
    return op, plan(op, signature, EFFORTS[effort], seed=0)


def most(draws, *axes):
    return max(math.prod(it.sizes[axis] for axis in axes) for it in draws)


@pytest.mark.parametrize(
    ("name", "type_name", "sizes"),
    [
        *(("matmul", it, {"tokens": 2048, "rows": 262_144, "k": 65_536}) for it in ("Q8_0", "Q4_K", "F16")),
        ("rope", "F32", {"tokens": 2048, "heads": 128, "k": 512}),
        ("get_rows", "Q4_0", {"table_rows": 262_144, "k": 65_536}),
        ("dequantize", "Q6_K", {"k": 65_536}),
        ("rms_norm", "F32", {"rows": 2048, "k": 65_536}),
        ("soft_max", "F32", {"rows": 2048, "k": 65_536}),
    ],
)
def test_standard_reaches_the_sizes_of_real_models(name, type_name, sizes):
    op, draws = planned(name, type_name)
    assert {axis: most(draws, axis) for axis, size in sizes.items() if most(draws, axis) < size} == {}
    assert most(draws, *op.out.axes) > 1 << 20


COMBINATIONS = {
    "one token, leftover rows, long K": lambda it, tokens, rows, k: tokens == 1 and rows % 64 and k >= 1024,
    "a tile of rows, many panels": lambda it, tokens, rows, k: rows >= 24 and k > 3072,
    "bias, many panels": lambda it, tokens, rows, k: "bias" in it.optional and k > 4096,
    "strides, many panels": lambda it, tokens, rows, k: it.layout.padded and rows > 1 and k > 2048,
    "aligned and large": lambda it, tokens, rows, k: it.layout.position == "roomy" and rows >= 16 and k >= 2048,
    "28 blocks": lambda it, tokens, rows, k: k == 896,
    "other values in a large batch": lambda it, tokens, rows, k: it.turn == 2 and tokens >= 40,
    "parts at once": lambda it, tokens, rows, k: it.layout.order == "together" and rows > 2,
}


@pytest.mark.parametrize("name", COMBINATIONS)
def test_standard_combines_sizes_and_features(name):
    assert any(COMBINATIONS[name](it, **it.sizes) for it in planned("matmul", "Q8_0")[1])


def test_standard_reaches_a_position_of_a_million():
    op, draws = planned("rope", "F32")
    longest = max(draws, key=lambda it: it.sizes["tokens"])
    assert written_out(Pools(op, 0).pool(longest).case)["positions"].max() >= 1_048_576


@pytest.mark.parametrize(("gibibytes", "passes"), [(64, True), (2, False)])
def test_thorough_passes_31_bits_where_memory_allows(monkeypatch, gibibytes, passes):
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": 4096, "SC_PHYS_PAGES": gibibytes << 18}.__getitem__)
    _, draws = planned.__wrapped__("matmul", "Q8_0", "thorough")
    for axes in (("rows", "k"), ("tokens", "k"), ("tokens", "rows")):
        assert (most(draws, *axes) > 1 << 31) == passes, axes


@pytest.mark.parametrize("op", SWEPT)
def test_the_sweeps_have_every_code_and_grid_entry(op):
    fmt, (case,) = op.format, CaseMaker.of(op).sweeps(Noise(f"{op} sweeps 0"))
    data = case["w" if "w" in case else "x"]
    blocks = fmt.blocks(data).ravel()
    if isinstance(fmt, Coded):
        at_each_place = fmt.unpack(data).q.reshape(-1, fmt.block_size).T
        assert all(set(fmt.levels) == set(it.tolist()) for it in at_each_place)
    elif fmt.entries:
        assert len(np.unique(fmt.entries(blocks))) == getattr(gguf.quants, fmt.name).grid_shape[0]
    else:
        assert len(np.unique(blocks["qs"])) == {"TQ1_0": 3**5, "NVFP4": 256}[fmt.name]


def test_no_plan_goes_past_the_limits():
    _, draws = planned("matmul", "Q8_0", tokens=96, rows=100, k=4096)
    assert [most(draws, axis) for axis in ("tokens", "rows", "k")] == [96, 100, 4096]


def test_a_limit_on_k_may_be_less_than_a_vector():
    assert most(planned("rms_norm", "F32", k=16)[1], "k") == 16


@pytest.mark.parametrize("limit", ["rows = 4", "tokens = 1"])
def test_a_limit_below_the_smallest_cases_is_refused(libraries, tmp_path, limit):
    manifest = tmp_path / "kernels.toml"
    line = 'token_block_restarts = { w = "Q8_0", x = "Q8_0", args = "w, x, out, tokens, rows, k", limits = { %s } }'
    manifest.write_text("[matmul]\n" + line % limit)
    with pytest.raises(parity.ParityError, match=r"must be \d or more.*out of args"):
        parity.check(kernels=manifest, lib=libraries.build("sizes"))


@pytest.fixture(scope="module")
def limited(libraries, tmp_path_factory):
    """It is wrong from 97 tokens, which its manifest rules out."""
    manifest = tmp_path_factory.mktemp("limited") / "kernels.toml"
    manifest.write_text((HERE / "sizes.toml").read_text().replace("{ rows = 8,", "{ tokens = 96, rows = 100,"))
    library = libraries.build("sizes")
    return parity.check(kernels=manifest, lib=library, select="token_block_restarts", effort="standard")


def test_the_limits_of_a_manifest_are_honoured(limited):
    (result,) = limited.results
    assert result.verdict == "exact"
    assert [result.largest[axis] for axis in ("tokens", "rows", "k")] == [96, 100, 32]


def test_the_report_states_the_effort_and_the_largest_sizes(limited):
    (result,), line = limited.results, dict(summary_lines(limited))["effort"]
    assert limited.effort == result.effort == "standard"
    assert line.startswith(f"standard: {result.generated} generated cases, with up to 96 tokens, 100 rows, K = 32")


def test_lines_that_never_ran_are_named(libraries):
    report = libraries.report("unreached", "add_with_long_path", flags=("-g", "-O0"))
    source = (HERE / "unreached.c").read_text().splitlines()
    line = next(number for number, text in enumerate(source, 1) if "/* unreached */" in text)
    assert report.ok
    assert [(it.function, it.lines) for it in report.builds[0].never_ran] == [("add_with_long_path", ((line, line),))]
    assert f"unreached.c:{line} in add_with_long_path" in dict(summary_lines(report))["never ran"]


@pytest.mark.parametrize(
    ("rows", "returned", "size"),
    [(1, (7 << 32) + 64, 64), (1 << 20, 3 << 30, 3 << 30), (1 << 20, 5 << 30, 5 << 30), (1 << 20, -(1 << 30), 3 << 30)],
)
def test_a_workspace_passes_2_gib_only_in_a_large_case(rows, returned, size):
    call = SimpleNamespace(case=SimpleNamespace(work=rows * 4096), layout=ROOMY, _call=lambda _: np.int64(returned))
    assert Invocation._size_from(call, None) == size
