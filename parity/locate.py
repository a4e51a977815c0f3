"""Finds the kernel sources, fixtures and caches, in a checkout and in an installation alike."""

import os
from pathlib import Path

from platformdirs import user_cache_path

PACKAGE = Path(__file__).resolve().parent
# A wheel carries kernels_c and fixtures inside the package; a checkout has them beside it.
IS_CHECKOUT = not (PACKAGE / "kernels_c").is_dir()
ROOT = PACKAGE.parent if IS_CHECKOUT else PACKAGE
KERNELS = ROOT / "kernels_c"
FIXTURES = ROOT / "fixtures"


def cache_dir() -> Path:
    return Path(os.environ.get("PARITY_CACHE") or user_cache_path("parity")).absolute()
