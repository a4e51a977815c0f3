"""Block layouts of every type in the pinned llama.cpp. A module placed here registers the types it defines."""

from enum import Enum
from importlib import import_module
from pkgutil import iter_modules

from parity.errors import ParityError, nearest
from parity.formats.activations import Q8_0, Q8_1, Q8_K, Activation, Rounding, encode_activations
from parity.formats.base import Format
from parity.formats.coded import Bits, Coded, Unpacked
from parity.formats.plain import BF16, F16, F32, I32, I64, Plain

TypeName = str | Enum  # such as gguf.GGMLQuantizationType.Q4_0

_BY_ID = {
    found.id: found
    for module in iter_modules(__path__)
    for found in vars(import_module(f"{__name__}.{module.name}")).values()
    if isinstance(found, Format)
}
FORMATS = {_BY_ID[type_id].name: _BY_ID[type_id] for type_id in sorted(_BY_ID)}


def by_id(type_id: int) -> Format | None:
    return _BY_ID.get(type_id)


def by_name(name: TypeName) -> Format:
    name = name.name if isinstance(name, Enum) else str(name)
    if name.upper() not in FORMATS:
        raise ParityError(f"Unknown type {name!r}. {nearest(name, FORMATS)}")
    return FORMATS[name.upper()]


def activations_of(weights: Format) -> Format:
    """The type that the pinned llama.cpp multiplies these weights with."""
    return FORMATS[str(weights.dot_type)]
