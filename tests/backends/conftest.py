import shutil
import subprocess
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from parity.native.targets import isa_rows
from parity.reference.llama import find_llama
from parity.trace.defaults import best_build
from parity.trace.libllama import locate

RETURN = b"\xc3"


def patch(library, chosen, code=RETURN):
    """Overwrites the start of each function whose name is chosen."""
    with library.open("r+b") as file:
        elf = ELFFile(file)
        symbols = (it for it in elf.get_section_by_name(".dynsym").iter_symbols() if chosen(it.name))
        places = [next(elf.address_offsets(it["st_value"])) for it in symbols if it["st_shndx"] != "SHN_UNDEF"]
        assert places
        for place in places:
            file.seek(place)
            file.write(code)


@pytest.fixture(scope="session")
def haswell(pinned_build):
    if not isa_rows()["avx2"].is_native:
        pytest.skip("needs AVX2")
    return pinned_build("haswell")


@pytest.fixture(scope="session")
def packaged(conda_llama):
    """The one that CI has on every run. It has neither tinyBLAS's kernels nor repacked ones."""
    (build,) = find_llama(conda_llama).builds.values()
    if build.arch != "x86_64":
        pytest.skip("needs x86-64")
    return build


def copied(build, folder):
    """Beside links to what it needs."""
    library = folder / build.cpu_library.name
    shutil.copy(build.cpu_library, library)
    for needed in build.base_library.parent.glob("lib*.so.*"):
        (folder / needed.name).symlink_to(needed)
    if not (base := folder / build.base_library.name).exists():
        base.symlink_to(build.base_library)
    return library


@pytest.fixture
def sabotaged(tmp_path):
    """A copy of a library in which the functions whose names begin so do nothing."""

    def copy(build, prefix):
        library = copied(build, tmp_path)
        patch(library, lambda name: name.startswith(prefix))
        return library

    return copy


@pytest.fixture
def fork(packaged, tmp_path):
    """It exports a dot product for a type of its own. The name has the old one's hash, so the library still loads."""
    library = copied(packaged, tmp_path)
    library.write_bytes(library.read_bytes().replace(b"_dot_q5_1_q8_1\0", b"_dot_ow_1_q8_1\0"))
    return library


@pytest.fixture
def vulkan(conda_llama, monkeypatch):
    if not (driver := next(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"), None)):
        pytest.skip("needs mesa-vulkan-drivers")
    monkeypatch.setenv("VK_ICD_FILENAMES", str(driver))
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
    return conda_llama


@pytest.fixture(scope="session")
def pin(pinned_llama):
    return locate(pinned_llama, best_build(pinned_llama))


@pytest.fixture(scope="session")
def faults_library(pin, tmp_path_factory):
    library, source = tmp_path_factory.mktemp("faults") / "faults.so", Path(__file__).with_name("graph_faults.c")
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{pin.headers[1].parent}", source, "-o", library], check=True)
    return library


@pytest.fixture
def faulty(pin, faults_library, tmp_path, monkeypatch):
    """Gives the CPU library of a build with the named fault. In a fork, GEGLU has a name that parity does not know."""
    monkeypatch.setenv("LD_PRELOAD", str(faults_library))

    def build(fault, is_fork=False):
        (folder := tmp_path / f"fault-{fault}").mkdir()
        for library in (pin.registry, pin.llama):
            (folder / library.name).symlink_to(library)
        base = pin.base.read_bytes()
        (folder / pin.base.name).write_bytes(base.replace(b"GEGLU\0", b"NOVEL\0") if is_fork else base)
        return Path(shutil.copy(pin.cpu, folder))

    return build
