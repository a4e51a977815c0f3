"""Keeps the results of a comparison's base, which many pull requests share."""

import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from parity.errors import ParityError
from parity.files import whole_or_nothing
from parity.jobs.check.checker import Digests
from parity.jobs.request import Request
from parity.judge.result import Report, is_known
from parity.locate import FIXTURES, PACKAGE, cache_dir
from parity.native.compile import cache_key
from parity.native.libm import probe_runtime_libm
from parity.native.targets import Runtime, host_features
from parity.trace.libllama import locate_beside
from parity.verdicts import is_fault

VARIABLES = ("GGML_", "LLAMA_", "LD_")  # how the names begin that may change a result


class Checked(NamedTuple):
    """One build's side of a comparison."""

    report: Report
    digests: dict[str, Digests]  # by kernel


def cached_check(request: Request, check: Callable[[], Checked]) -> Checked:
    """The results of `check`, or those of an earlier one of the same libraries by the same parity.

    A device's results also depend on its driver, so only those of CPU libraries are kept. Nor are those with a fault
    that is not known, which may have been the machine's.
    """
    if request.backend:
        return check()
    path = cache_dir() / "bases" / _key(request)
    with suppress(OSError, EOFError, pickle.UnpicklingError):
        kept: Checked = pickle.loads(path.read_bytes())
        return kept
    checked = check()
    if not any(is_fault(result.verdict) and not is_known(result) for result in checked.report.results):
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with whole_or_nothing(path) as temporary:
                temporary.write_bytes(pickle.dumps(checked))
    return checked


def _key(request: Request) -> str:
    library = Path(request.lib[0]).absolute()
    neighbours = (library.parent, library.parent.with_name("lib"))
    libraries = [path for folder in neighbours for path in _ggml_libraries(folder)]
    own_files = [path for folder in (PACKAGE, FIXTURES) for path in folder.rglob("*") if _is_source(path)]
    environment = sorted(item for item in os.environ.items() if item[0].startswith(VARIABLES))
    host = sorted(host_features()), probe_runtime_libm(Runtime()), np.__version__
    files = [library, *libraries, *_headers(library), *own_files]
    return cache_key(files, repr((replace(request, lib=()), environment, host)))


def _headers(library: Path) -> tuple[Path, ...]:
    """Whole graphs run only where the build has its headers."""
    try:
        return locate_beside(library.name, library).headers
    except ParityError:
        return ()


def _ggml_libraries(folder: Path) -> list[Path]:
    return [path for name in ("libggml.so*", "libggml-base.so*", "libllama.so*") for path in folder.glob(name)]


def _is_source(path: Path) -> bool:
    return path.is_file() and path.suffix != ".pyc"
