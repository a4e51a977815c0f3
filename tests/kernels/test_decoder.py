"""Our decoder kernels on inputs that no dump holds, against a live llama.cpp's SSE2 arithmetic."""

from contextlib import closing

import numpy as np
import pytest

from parity.formats import F32
from parity.native.libm import libm_gap, probe_runtime_libm
from parity.native.targets import HOST_ARCH, isas
from parity.ops import OPS
from parity.reference.llama import UNNAMED_BUILD, find_llama, fingerprint_of
from parity.subjects.ggml import GgmlSubject
from parity.subjects.invocation import NativeSubject
from parity.subjects.library import Library, our_build
from parity.subjects.manifest import OUR_MANIFEST, read_manifest

KERNELS = {kernel.op: kernel for kernel in read_manifest(OUR_MANIFEST).kernels}


def random_cases():
    rng = np.random.default_rng(0)

    def floats(*shape):
        return rng.standard_normal(shape, np.float32) * np.float32(10 ** rng.uniform(-3, 2))

    def case(section, x, given=None, **others):
        return OPS[section](F32).case(f"{section} {x.shape}", given, x=x, **others)

    # Every 16,411th float, which meets each of exp's branches in each binade.
    yield case("silu", np.arange(0, 2**32, 16411, np.int64).astype(np.uint32).view(np.float32)[None, :261712])
    yield case("silu", np.linspace(-135, 135, 100000, dtype=np.float32)[None])
    for k in (*range(1, 36), 63, 64, 65, 130):
        x, y, size = floats(2, k), floats(2, k), float(rng.random())
        yield from (case(section, x, y=y) for section in ("add", "mul", "swiglu"))
        yield case("rms_norm", x, {"eps": size / 1000}, weight=y[0])
        yield case("soft_max", x, {"scale": size}, mask=y)
        given = {"dims": 2 * rng.integers(1, k + 1), "mode": k % 2 * 2, "freq_base": 1e6 * size, "freq_scale": size}
        yield case("rope", floats(2, 3, 2 * k), given, positions=rng.integers(0, 5000, 2, np.int32))


@pytest.fixture(scope="module", params=["pinned_llama", "conda_llama"])
def expected(request):
    if HOST_ARCH != "x86_64":
        pytest.skip("needs an x86-64 llama.cpp")
    builds = find_llama(request.getfixturevalue(request.param)).builds
    with closing((builds.get("x64") or builds[UNNAMED_BUILD]).open()) as ggml:
        outputs = [(case, GgmlSubject(ggml, case.op).run(case).output) for case in random_cases()]
        return fingerprint_of(ggml).libm, outputs


@pytest.mark.parametrize("isa", isas())
def test_any_length_and_setting(expected, isa):
    (libm, outputs), build = expected, our_build(isa)
    if not build.ran:
        pytest.skip(f"{isa}: {build.why_skipped}")
    with closing(Library(build)) as library:
        if gap := libm_gap(list(libm), probe_runtime_libm(build.runtime), libm):
            pytest.skip(gap)
        for case, want in outputs:
            outcome = NativeSubject(KERNELS[case.op], library).run(case)
            assert outcome.fault is None, case.name
            assert case.canonical(outcome.output).tobytes() == want.tobytes(), case.name
