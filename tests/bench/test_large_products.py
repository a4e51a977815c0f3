"""The paths of our GEMMs that only products of a benchmark's size reach."""

from contextlib import closing
from functools import cache

import pytest

from parity.jobs.bench.workload import Shape, Workload
from parity.native.targets import isas
from parity.subjects.invocation import NativeSubject
from parity.subjects.library import Library, our_build
from parity.subjects.manifest import OUR_MANIFEST, read_manifest

KERNELS = {kernel.name: kernel for kernel in read_manifest(OUR_MANIFEST).kernels}
# The first pass keeps its strips in the rows of the output that are still to come. The last has no such rows, so it
# takes several pieces of several bands.
SHAPE, TOKENS = Shape(477, 1280), 139


@cache
def workload(op):
    return Workload(op, SHAPE, TOKENS)


@pytest.fixture(scope="module", params=[label for label, isa in isas().items() if isa.is_native and label != "scalar"])
def library(request):
    with closing(Library(our_build(request.param))) as opened:
        yield opened


@pytest.mark.parametrize("form", ["nt", "packed"])
@pytest.mark.parametrize("types", ["q5_0_q8_0", "q8_0_q8_0", "q2_k_q8_k", "q5_k_q8_k", "iq4_xs_q8_k"])
def test_several_passes_over_long_rows(library, form, types):
    kernel = KERNELS[f"gemm_{form}_{types}"]
    work = workload(kernel.op)
    subject = NativeSubject(kernel, library)
    outcome = subject.run(work.case)
    assert outcome.fault is None
    assert (kernel.against, work.verify(subject, outcome.output)) == (("x64",), "exact")
