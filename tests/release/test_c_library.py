"""C written against release 0.1.0 still compiles with the header and links with the library."""

import os
import shlex
import subprocess

import cffi

import parity
from tests.release.user import DATA, ROOT

PROTOTYPES = (DATA / "prototypes.h").read_text()
NAMES = [prototype.partition("(")[0].split()[-1].lstrip("*") for prototype in PROTOTYPES.splitlines()]


def test_the_header_keeps_every_prototype():
    # The uses fail for a function that is gone, and the old prototypes for one whose type has changed.
    uses = "".join(f"(void){name};\n" for name in NAMES)
    source = f'#include "parity_kernels.h"\nvoid use(void) {{\n{uses}}}\n{PROTOTYPES}'
    source += '_Static_assert(PARITY_ROPE_NORMAL == 0 && PARITY_ROPE_NEOX == 2, "the rope modes");'
    command = [*shlex.split(os.environ.get("CC") or "cc"), "-fsyntax-only", f"-I{ROOT / 'kernels_c'}", "-xc", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_library_keeps_every_export():
    ffi = cffi.FFI()
    ffi.cdef(PROTOTYPES)
    for kernels in (parity.load_kernels("scalar"), parity.load_kernels()):
        library = ffi.dlopen(str(kernels.path))
        assert kernels.path.name == "libparity_kernels.so"
        assert [name for name in NAMES if not hasattr(library, name)] == []
