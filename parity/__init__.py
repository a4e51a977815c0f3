"""Checks quantized kernels against llama.cpp bit for bit."""

from importlib import import_module
from typing import TYPE_CHECKING

from parity.errors import ParityError

if TYPE_CHECKING:
    from parity.api import assert_ok, check, check_function
    from parity.capturing import get_include
    from parity.capturing.gguf_loading import load_transformers
    from parity.capturing.hooks import capture
    from parity.judge.result import Report, Result
    from parity.kernels import load_kernels

__all__ = [
    "ParityError",
    "Report",
    "Result",
    "assert_ok",
    "capture",
    "check",
    "check_function",
    "get_include",
    "load_kernels",
    "load_transformers",
]

# Imported on first use, because pytest loads our plugin in every project that has parity installed.
_HOMES = {
    "assert_ok": "api",
    "capture": "capturing.hooks",
    "check": "api",
    "check_function": "api",
    "Report": "judge.result",
    "Result": "judge.result",
    "get_include": "capturing",
    "load_kernels": "kernels",
    "load_transformers": "capturing.gguf_loading",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'parity' has no attribute {name!r}")
    return getattr(import_module(f"parity.{_HOMES[name]}"), name)
