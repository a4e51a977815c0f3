"""pip is replaced here, since a real build takes minutes."""

import subprocess
from pathlib import Path

import pytest

from parity.errors import ParityError
from parity.reference import install


class FakePip:
    def __init__(self):
        self.environments, self.status = [], 0

    def __call__(self, command, env, **_):
        self.environments.append(env)
        target = Path(next(word for word in command if word.startswith("--target=")).split("=", 1)[1])
        for folder in (target / "bin", target.parent / "build/bin"):
            folder.mkdir(parents=True)
            (folder / "libggml-cpu.so").touch()
        return subprocess.CompletedProcess(command, self.status)


@pytest.fixture
def pip(monkeypatch, tmp_path):
    monkeypatch.setenv("PARITY_CACHE", str(tmp_path))
    monkeypatch.setattr(install, "HOST_ARCH", "x86_64")
    monkeypatch.setattr(install.shutil, "which", lambda name: name)
    monkeypatch.setattr(install.subprocess, "run", fake := FakePip())
    return fake


def folders(path):
    return sorted(child.name for child in path.iterdir() if child.is_dir())


def test_each_part_is_built_once_and_only_the_folder_is_printed(pip, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("CFLAGS", "-ffast-math")
    install.main("1.2.3")
    install.main("1.2.3")
    folder = tmp_path / "llama.cpp-1.2.3"
    assert capsys.readouterr().out == f"{folder}\n" * 2
    assert folders(folder) == ["neon", "neon-dotprod", "x86"]
    assert (folder / "neon/libggml-cpu.so").exists()
    assert ["CFLAGS" in environment for environment in pip.environments] == [False] * 3


def test_a_failed_build_leaves_no_part(pip):
    pip.status = 1
    with pytest.raises(ParityError, match=r"x86\.log says why"):
        install.install()
    assert folders(install.reference_folder()) == []


def test_a_part_without_its_compiler_is_skipped_aloud(pip, monkeypatch, capsys):
    monkeypatch.setattr(install.shutil, "which", lambda name: "aarch64" not in name)
    assert folders(install.install()) == ["x86"]
    assert capsys.readouterr().err.count("apt install g++-aarch64-linux-gnu") == 2
    with pytest.raises(ParityError, match="nothing was installed"):
        install.install(names=("neon", "neon-dotprod"))


def test_a_cross_build_gets_its_isas_options_and_its_architectures_tools(pip):
    install.install(names=("neon-dotprod",))
    assert pip.environments[0]["CMAKE_ARGS"].split() == [
        *install.COMMON_OPTIONS,
        "-DGGML_CPU_ARM_ARCH=armv8.2-a+dotprod",
        "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON",
    ]


def test_an_unknown_part_is_refused_before_any_is_built(pip):
    with pytest.raises(ParityError, match="no part 'noen'"):
        install.install(names=("x86", "noen"))
    assert not pip.environments


def test_a_version_is_not_a_path(pip):
    with pytest.raises(ParityError, match="not a version"):
        install.install("../elsewhere")
