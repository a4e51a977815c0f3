"""Measures the CPU time and memory of checking one GEMM at the default effort, workers included. Linux only.

    python bench/check_cost.py [KERNEL ...]

Each is checked in a new process, in the scalar build and in the best native one. Importing the package is not counted.
"""

import os
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

import parity
from parity.generated.sizes import DEFAULT_EFFORT
from parity.native.compile import kernel_library
from parity.native.targets import best_isa

KERNELS = ("gemm_nt_q8_0_q8_0", "gemm_nt_q4_k_q8_k", "gemm_packed_q4_0_q8_0", "gemm_nt_f16_f32")


def cost(kernel: str, build: str) -> str:
    """The workers' buffers are mapped in this process too, so its peak counts them."""
    before = sum(os.times()[:4])
    (result,) = parity.check(select=f"{kernel} and not _ref", isa=[build], effort=DEFAULT_EFFORT).results
    seconds, megabytes = sum(os.times()[:4]) - before, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"{kernel:<24}{build:<12}{result.verdict:<8}{result.generated:>6} cases{seconds:>6.1f} s{megabytes:>6.0f} MB"


def main() -> None:
    for build in dict.fromkeys(("scalar", best_isa().name)):
        kernel_library(build)
        for kernel in sys.argv[1:] or KERNELS:
            with ProcessPoolExecutor(1) as process:
                print(process.submit(cost, kernel, build).result())


if __name__ == "__main__":
    main()
