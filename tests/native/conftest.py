import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def build_library(tmp_path_factory):
    """Compiles a file, or source text, to a shared library in a folder of its own."""

    def build(source, *flags, compiler=None, suffix=".c"):
        command = shlex.split(compiler or os.environ.get("CC") or "cc")
        if not shutil.which(command[0]):
            pytest.skip(f"needs {command[0]}")
        folder = tmp_path_factory.mktemp("library")
        if not isinstance(source, Path):
            (folder / f"mine{suffix}").write_text(source)
            source = folder / f"mine{suffix}"
        options = ["-O1", "-ffp-contract=off", "-shared", "-fPIC", f"-I{Path(__file__).parent}"]
        subprocess.run([*command, *options, source, "-o", folder / "libmine.so", *flags, "-lm"], check=True)
        return folder / "libmine.so"

    return build
