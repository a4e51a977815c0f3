"""Rotates pairs of elements in each head, by angles that grow with the token's position."""

from parity.ops.rope.backward import RopeBack
from parity.ops.rope.multi_section import MultiSectionRope
from parity.ops.rope.plain import ROPE_MODES, Rope
from parity.ops.rope.query_and_key import QueryAndKeyRope
from parity.ops.rope.signature import RopeSignature

__all__ = ["ROPE_MODES", "MultiSectionRope", "QueryAndKeyRope", "Rope", "RopeBack", "RopeSignature"]
