"""Each build against its scalar twin, on inputs that no dump holds: any block bytes, and any shape."""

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
