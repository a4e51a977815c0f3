"""The arrays that a Python function takes and returns: NumPy's, or PyTorch's tensors."""

import sys
from importlib import import_module
from typing import Any

import numpy as np

from parity.arrays import Array
from parity.errors import ParityError
from parity.formats import BF16, Format

DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "int32": "I32", "int64": "I64"}


def type_name(given: Any) -> str:
    """ggml's name for a type that is given by that name, or as a dtype of NumPy or PyTorch."""
    text = str(getattr(given, "__name__", None) or getattr(given, "name", given))
    return DTYPES.get(text.removeprefix("torch."), text)


class Arrays:
    """Passes values to and from a function as NumPy arrays. NumPy has no BF16, so such values are uint16."""

    types_all = False  # whether F32, F16 and BF16 go as numbers even where the op takes any type's bytes

    def name_of(self, fmt: Format) -> str:
        return str(fmt.dtype["value"]) if fmt.has_field("value") else "uint8"

    def make(self, values: Array, fmt: Format | None) -> Any:
        """A copy of the values, as the kind of array that the function takes."""
        return values.copy()

    def read(self, returned: Any) -> tuple[Array, str]:
        """What a function returned, as a NumPy array with the same bits, and the name of its type."""
        torch = sys.modules.get("torch")
        if torch and isinstance(returned, torch.Tensor):
            returned = returned.detach().cpu()
            if returned.dtype == torch.bfloat16:
                return returned.view(torch.int16).numpy().view(np.uint16), self.name_of(BF16)
        values = np.asarray(returned)
        return values, str(values.dtype)


class Tensors(Arrays):
    types_all = True

    def __init__(self, device: str) -> None:
        try:
            self._torch = import_module("torch")
        except ImportError as error:
            raise ParityError('tensors="torch" needs PyTorch: pip install torch.') from error
        try:
            self._torch.zeros(1, device=device).cpu()
        except (RuntimeError, AssertionError) as error:
            raise ParityError(f"PyTorch cannot use the device {device!r}: {error}") from error
        self._device = device

    def name_of(self, fmt: Format) -> str:
        return "bfloat16" if fmt is BF16 else super().name_of(fmt)

    def make(self, values: Array, fmt: Format | None) -> Any:
        if fmt is BF16:
            return self._torch.from_numpy(values.copy().view(np.int16)).view(self._torch.bfloat16).to(self._device)
        return self._torch.from_numpy(values.copy()).to(self._device)
