"""parity's verdict on each mutant, through the public API."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import parity
from tests.mutants import compiler
from tests.mutants.mutator import KERNELS

TIMEOUT = 1
BATCH = 16


class Verdict(NamedTuple):
    verdict: str
    cause: str | None
    detail: str


def check(kernel, libraries, **options):
    """Each library is a build of its own, and so has a worker process to itself."""
    builds = [f"{label}={path}" for label, path in libraries.items()]
    report = parity.check(kernels=KERNELS / f"{kernel}.toml", lib=builds, timeout=TIMEOUT, **options)
    return {result.build: Verdict(str(result.verdict), result.cause, result.detail) for result in report.results}


def check_originals(kernels, **options):
    return {kernel: check(kernel, {kernel: compiler.original(kernel)}, **options)[kernel] for kernel in kernels}


def check_batch(mutants, **options):
    return check(mutants[0].kernel, {mutant.key: compiler.library(mutant.source) for mutant in mutants}, **options)


def check_mutants(mutants, jobs, **options):
    batches = []
    for kernel in sorted({mutant.kernel for mutant in mutants}):
        own = [mutant for mutant in mutants if mutant.kernel == kernel]
        batches += [own[first : first + BATCH] for first in range(0, len(own), BATCH)]
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        answers = pool.map(partial(check_batch, **options), batches)
        return {key: verdict for answer in answers for key, verdict in answer.items()}
