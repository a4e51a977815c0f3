import shutil
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from parity.native.targets import isa_rows
from parity.reference.llama import find_llama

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
def haswell(pinned_llama):
    if not isa_rows()["avx2"].is_native:
        pytest.skip("needs AVX2")
    return find_llama(pinned_llama).builds["haswell"]


@pytest.fixture
def sabotaged(haswell, tmp_path):
    """A copy of the library in which the functions whose names begin so do nothing."""

    def copy(prefix):
        shutil.copy(haswell.base_library, tmp_path)
        library = tmp_path / haswell.cpu_library.name
        shutil.copy(haswell.cpu_library, library)
        patch(library, lambda name: name.startswith(prefix))
        return library

    return copy


@pytest.fixture
def vulkan(conda_llama, monkeypatch):
    if not (driver := next(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"), None)):
        pytest.skip("needs mesa-vulkan-drivers")
    monkeypatch.setenv("VK_ICD_FILENAMES", str(driver))
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
    return conda_llama


@pytest.fixture
def conda_cpu(conda_llama):
    (build,) = find_llama(conda_llama).builds.values()
    return build.cpu_library
