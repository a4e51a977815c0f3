import os
import shlex
import subprocess
from pathlib import Path

import pytest

import parity

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def compile_c():
    def run(*words):
        subprocess.run([*shlex.split(os.environ.get("CC") or "cc"), "-O1", "-ffp-contract=off", *words], check=True)

    return run


@pytest.fixture(scope="session")
def libraries(tmp_path_factory, compile_c):
    """The kernels as they should be, and with a fault in each."""
    folder = tmp_path_factory.mktemp("libraries")
    for name, faulty in (("sound", 0), ("faulty", 1)):
        compile_c("-shared", "-fPIC", f"-DFAULT={faulty}", HERE / "library.c", "-o", folder / f"{name}.so", "-lm")
    return folder / "sound.so", folder / "faulty.so"


@pytest.fixture(scope="session")
def sound(libraries):
    return {it.kernel: it for it in parity.check(kernels=HERE / "library.toml", lib=libraries[0]).results}


@pytest.fixture(scope="session")
def faulty(libraries, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reproducers")
    report = parity.check(kernels=HERE / "library.toml", lib=libraries[1], reproducers=folder)
    return {it.kernel: it for it in report.results}
