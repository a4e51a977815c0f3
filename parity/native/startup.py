"""Makes a process of our own cheaper to start: the command line, or a worker that runs a job."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

BLAS_THREADS = "OPENBLAS_NUM_THREADS"
KEPT_BYTES = 30 << 20  # just under the most that the thresholds of glibc's malloc follow


@contextmanager
def quick_imports() -> Iterator[None]:
    """Does nothing where NumPy is already loaded, since that process belongs to another program."""
    if "numpy" in sys.modules:
        yield
        return
    # Once it has freed so large a block, malloc reuses the pages of smaller arrays and no longer maps each anew.
    bytes(KEPT_BYTES)
    # NumPy's BLAS would start a spinning thread for each core. One that llama.cpp loads later must not see this.
    is_chosen = BLAS_THREADS in os.environ
    os.environ.setdefault(BLAS_THREADS, "1")
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # modules are never garbage, so no collection need walk them, not even the last
        gc.enable()
        if not is_chosen:
            del os.environ[BLAS_THREADS]
