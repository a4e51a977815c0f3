"""The ops. A module placed here that defines an `Op` with a name is all that it takes to add one."""

from importlib import import_module
from pkgutil import iter_modules

from parity.formats import F32, FORMATS
from parity.ops.base import Op

__all__ = ["OPS", "all_ops", "op_named"]

# Reports and dumps list these first, and any others by name.
_LISTED_FIRST = ("matmul", "dequantize", "quantize", "get_rows", "set_rows", "add", "mul", "rms_norm", "silu", "swiglu")
_FOUND = {
    found.name: found
    for module in iter_modules(__path__)
    if module.name != "suite"
    for found in vars(import_module(f"{__name__}.{module.name}")).values()
    if isinstance(found, type) and issubclass(found, Op) and hasattr(found, "name")
}
OPS: dict[str, type[Op]] = {name: _FOUND[name] for name in (*_LISTED_FIRST, "soft_max", "rope", *sorted(_FOUND))}


def all_ops() -> list[Op]:
    """Each op on each type that llama.cpp has it for."""
    return [op for kind in OPS.values() for op in kind.variants()]


def op_named(text: str) -> Op:
    """The op for a text such as `matmul Q4_0`, as results name it. One from a later release gets the defaults."""
    name, _, types = text.partition(" ")
    return OPS.get(name, Op)(FORMATS.get(types.partition("+")[0], F32))
