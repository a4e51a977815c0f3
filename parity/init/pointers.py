"""What a pointer's C type allows it to point to."""

from functools import lru_cache

from parity.formats import BF16, F16, F32, I32, I64, Format, Plain
from parity.init.names import Name
from parity.init.prototypes import CParameter

NARROW = (F16, BF16)


@lru_cache(maxsize=4096)
def pointed_format(parameter: CParameter) -> Format | None:
    """What the name of a pointer's type says that it points to."""
    target = parameter.type.target
    if target is None or target.kind in ("void", "pointer"):
        return None
    named = Name.of(target.name)
    if named.types and not named.bare[0] and target.size in (0, named.types[0].block_bytes):
        return named.types[0]
    return F32 if (target.kind, target.size) == ("float", 4) else None


def may_hold(parameter: CParameter, fmt: Format) -> bool:
    target = parameter.type.target
    if target is None or target.kind == "pointer":
        return False
    if named := pointed_format(parameter):
        return named is fmt
    if not target.size:
        return True
    if target.kind == "other":
        return target.size == fmt.block_bytes and fmt not in (F32, I32, I64)
    if isinstance(fmt, Plain):
        return target.size == fmt.block_bytes and fmt is not F32 and (target.kind == "integer" or fmt in NARROW)
    return target.size == 1


def is_const(parameter: CParameter) -> bool:
    return bool(parameter.type.target and parameter.type.target.const)
