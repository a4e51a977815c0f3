"""Each build against its scalar twin, on inputs that no dump holds: any block bytes, and any shape."""

import itertools
import random
from contextlib import closing

import numpy as np
import pytest

import parity
from parity.formats import Activation
from parity.native.compile import kernel_library
from parity.native.targets import Unavailable, isas, trapping
from parity.ops.base import Layout
from parity.subjects.invocation import NativeSubject
from parity.subjects.library import Library, our_build
from parity.subjects.manifest import OUR_MANIFEST, read_manifest

KERNELS = {kernel.name: kernel for kernel in read_manifest(OUR_MANIFEST).kernels}
TWINS = {
    name: twin
    for name, kernel in KERNELS.items()
    if kernel.op.name in ("matmul", "dequantize", "quantize")
    and (twin := KERNELS.get(name.replace("gemm_packed", "gemm_nt") + "_ref"))
}
NAMES = {
    "scalar": "Scalar",
    "avx": "AVX",
    "avx2": "AVX2",
    "avxvnni": "AVX-VNNI",
    "avx512": "AVX-512",
    "avx512vnni": "AVX-512 VNNI",
    "amx": "AMX",
    "neon": "NEON",
    "neon-dotprod": "NEON dotprod",
    "neon-i8mm": "NEON i8mm",
}


@pytest.fixture(scope="module", params=isas())
def library(request):
    build = our_build(request.param)
    if not build.ran:
        pytest.skip(f"{build.label}: {build.why_skipped}")
    with closing(Library(build)) as opened:
        yield opened


def any_blocks(rng, fmt, rows, k):
    """Random bytes inside the input domain: finite scales and true sums."""
    data = rng.integers(0, 256, (rows, fmt.row_bytes(k)), np.uint8)
    blocks = fmt.blocks(data)
    for field in {"d", "m", "dmin"} & set(fmt.dtype.names):
        blocks[field][~np.isfinite(blocks[field])] = 0.25
    return fmt.from_codes(blocks["qs"], blocks["d"]) if isinstance(fmt, Activation) and blocks.size else data


def random_case(kernel, seed, tokens, rows, blocks):
    rng, fmt = np.random.default_rng(seed), kernel.op.format
    k = blocks * fmt.block_size * (1 if fmt.block_size > 1 else 7)
    if kernel.op.name == "matmul":
        return kernel.op.case("random", x=any_blocks(rng, kernel.x, tokens, k), w=any_blocks(rng, fmt, rows, k))
    if kernel.op.name == "dequantize":
        return kernel.op.case("random", x=any_blocks(rng, fmt, rows, k))
    sizes = 10.0 ** rng.integers(-30, 7, (rows, 1))
    return kernel.op.case("random", x=(rng.standard_normal((rows, k)) * sizes).astype(np.float32))


def calls_for(name):
    """Each has a seed, the counts of tokens, rows and blocks, and where the buffers lie. The edges come first."""
    edges = [(0, 0, 0), (0, 3, 1), (3, 0, 1), (9, 17, 0), (1, 1, 1), (17, 53, 3)]
    yield from ((seed, *sizes, "end") for seed, sizes in enumerate(edges))
    rng = random.Random(name)
    for position in ("end", "start", "odd") * 3:
        yield rng.getrandbits(32), rng.randint(1, 19), rng.randint(1, 70), rng.randint(1, 5), position


@pytest.mark.parametrize("name", TWINS)
def test_equals_its_scalar_twin(library, name):
    for call in calls_for(name):
        seed, tokens, rows, blocks, position = call
        case = random_case(KERNELS[name], seed, tokens, rows, blocks)
        twin = NativeSubject(TWINS[name], library).run(case)
        want = twin.output
        if seed % 2 and "w" in case:
            case = case.having(bias=np.random.default_rng(seed).standard_normal(rows, np.float32))
            want = want + case["bias"]
        got = NativeSubject(KERNELS[name], library).run(case, Layout(position, splits=1 + seed % 3))
        assert (got.fault, twin.fault) == (None, None), call
        assert case.canonical(got.output).tobytes() == case.canonical(want).tobytes(), call


def activations_at_the_limits_of_int16(fmt):
    """Rows of one value, and rows in which each four products that share an int16 have 254 to 258 times a weight."""
    rows = [np.full(256, value) for value in (-128, -127, 127)]
    for total, sign in itertools.product(range(254, 259), (1, -1)):
        rows.append(sign * np.tile([64, 64, 64, 64, 64, total - 192, total - 192, 64], 32))
    codes = np.array(rows, np.int8).reshape(len(rows), -1, fmt.block_size)
    return fmt.from_codes(codes, np.ones(codes.shape[:2], fmt.dtype["d"]))


@pytest.mark.parametrize("name", [name for name in TWINS if name.startswith("gemm_packed")])
def test_sums_at_the_limits_of_int16(library, name):
    """Each row of weights is one byte throughout, so some rows have only their type's largest or smallest weight."""
    kernel, fmt = KERNELS[name], KERNELS[name].op.format
    weights = np.arange(256, dtype=np.uint8)[:, None].repeat(fmt.row_bytes(256), axis=1)
    for field in {"d", "m", "dmin"} & set(fmt.dtype.names):
        fmt.blocks(weights)[field] = 1
    activations = activations_at_the_limits_of_int16(kernel.x)
    for x in (activations, activations[:1]):
        case = kernel.op.case("limits", x=x, w=weights)
        got, want = (NativeSubject(each, library).run(case).output for each in (kernel, TWINS[name]))
        assert case.canonical(got).tobytes() == case.canonical(want).tobytes()


def test_names_itself(library):
    suffix = " (modelled)" if library.build.ran == "modelled" else ""
    assert library.text_from("gemm_batch_int8_impl_name") == NAMES[library.build.label] + suffix


@pytest.mark.parametrize("label", [label for label, isa in isas().items() if isa.model])
def test_the_real_binary_where_the_check_takes_its_model(label):
    """The C model stands in for the source; this runs the instructions that the compiler really chose."""
    if isas()[label].is_native:
        pytest.skip(f"{label} runs natively here")
    try:
        trapping()
    except Unavailable as why:
        pytest.skip(str(why))
    report = parity.check(lib=kernel_library(label), select="gemm and not _ref and (one-block or real)")
    parity.assert_ok(report)
    assert {result.ran for result in report.results} == {"modelled"}
    assert "modelled" not in report.builds[0].name
