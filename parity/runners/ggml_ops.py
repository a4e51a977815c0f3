"""Which ops a build of ggml has, by the names that it gives them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import count

from parity.native.process import Crash
from parity.subjects.ggml import GgmlLibrary
from parity.trace.graph import VIEW_OPS

NAME_GETTERS = ("ggml_op_name", "ggml_unary_op_name", "ggml_glu_op_name")
OP_NAME = re.compile(r"[A-Z][A-Z0-9_]*")
FAMILIES = frozenset({"UNARY", "GLU"})  # their functions count as the ops
UNBUILDABLE = frozenset({"FLASH_ATTN_BACK"})  # its function aborts on its first line
CALLBACK = re.compile(r"MAP_.*|CUSTOM")


def computing_ops(ggml: GgmlLibrary) -> set[str]:
    """Every op that computes something, apart from those that only call the user's function."""
    names = {name for getter in NAME_GETTERS if ggml.address(getter) for name in _names(ggml, getter)}
    return {name for name in names - VIEW_OPS - FAMILIES - UNBUILDABLE if not CALLBACK.fullmatch(name)}


def _names(ggml: GgmlLibrary, getter: str) -> Iterator[str]:
    """ggml exports no count of its ops, so this reads on until an entry is no name. If it runs into another of the
    three tables, those are names of ops too."""
    with suppress(Crash):
        for number in count():
            address = ggml.api(getter, number)
            if not (address and OP_NAME.fullmatch(name := ggml.worker.read_text(address))):
                return
            yield name
