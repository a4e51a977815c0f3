import os
import shlex
import shutil
import subprocess

import pytest

from tests.release.user import DATA


@pytest.fixture(scope="session")
def release_folder(tmp_path_factory):
    """A copy of `data`, with the library that its manifests name."""
    folder = shutil.copytree(DATA, tmp_path_factory.mktemp("release") / "data")
    flags = ["-O0", "-g", "-ffp-contract=off", "-shared", "-fPIC"]
    compiler = shlex.split(os.environ.get("CC") or "cc")
    subprocess.run([*compiler, *flags, "every_key.c", "-o", "libmine.so", "-lm"], cwd=folder, check=True)
    return folder


@pytest.fixture
def in_release_folder(release_folder, monkeypatch):
    monkeypatch.chdir(release_folder)
