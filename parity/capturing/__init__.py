"""Records another engine's tensors for `parity audit`."""

from pathlib import Path


def get_include() -> str:
    """The folder of parity_capture.h, which writes arrays from an engine in C or C++."""
    return str(Path(__file__).resolve().parent)
