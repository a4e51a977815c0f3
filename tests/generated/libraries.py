"""Builds the C files of this folder, each of which has its manifest beside it, and checks one kernel at a time."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

import parity
from parity.native.targets import host_features

HERE = Path(__file__).parent
FLAGS = ("-O2", "-ftree-vectorize", "-ffp-contract=off", "-pthread", "-shared", "-fPIC")


class Libraries:
    def __init__(self, folder):
        self._folder, self._built, self._reports = folder, {}, {}

    def build(self, name, *flags):
        if (name, flags) not in self._built:
            library = self._folder / f"lib{name}{len(self._built)}.so"
            command = [*shlex.split(os.environ.get("CC") or "cc"), *FLAGS, *flags, HERE / f"{name}.c"]
            done = subprocess.run([*command, "-o", library, "-lm"], capture_output=True, text=True)
            if done.returncode and re.search(r"omp\.h|-l[gi]?omp|-fopenmp", done.stderr):
                pytest.skip("needs a C compiler with OpenMP")
            assert done.returncode == 0, done.stderr
            self._built[name, flags] = library
        return self._built[name, flags]

    def report(self, name, kernel, effort="quick", flags=()):
        if (key := (name, kernel, effort, flags)) not in self._reports:
            library = self.build(name, *flags)
            self._reports[key] = parity.check(kernels=HERE / f"{name}.toml", lib=library, select=kernel, effort=effort)
        return self._reports[key]

    def result(self, name, kernel, effort="quick", flags=()):
        (result,) = self.report(name, kernel, effort, flags).results
        return result


def assert_judged(result, verdict, cause, *phrases):
    assert (result.verdict, result.cause) == (verdict, cause), result.detail
    for phrase in phrases:
        assert phrase in result.detail


def needs(*features):
    return pytest.mark.skipif(not set(features) <= host_features(), reason=f"needs a CPU with {', '.join(features)}")
