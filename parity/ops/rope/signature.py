"""How C kernels take a rope: with positions or tables, and on queries alone or with the keys."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from parity.arrays import Array
from parity.ops.base import Case, Number
from parity.ops.rope.arithmetic import estimate
from parity.ops.rope.plain import Rope
from parity.ops.rope.query_and_key import QueryAndKeyRope
from parity.ops.rope.rotation import ANGLE_SETTINGS, RotationSignature
from parity.ops.rope.tables import BY_POSITION, BY_TOKEN, follow_each_other, tables_for

IN_ANGLES = ("factors", *ANGLE_SETTINGS)


class RopeSignature(RotationSignature, of=Rope):
    forms: ClassVar = {
        "n_past": ("positions",),
        **{operand.role: ("positions", *IN_ANGLES) for operand in BY_TOKEN},
        **{operand.role: ("table_rows", *IN_ANGLES) for operand in BY_POSITION},
    }

    def conflict(self, said: Collection[str]) -> str | None:
        for cos, sin in ((f"cos{end}", f"sin{end}") for end in ("", "_full", "_table", "_full_table")):
            if (cos in said) != (sin in said):
                return f"args must have both {cos!r} and {sin!r}, or neither."
        if "n_past" in said and ("tokens" not in said or "positions" in said):
            return "'n_past' goes with 'tokens', in place of 'positions'. For one token a call, use 'position'."
        if "table_rows" in said and not any(operand.role in said for operand in BY_POSITION):
            return "'table_rows' needs a table with a row for each position, such as 'cos_table'."
        by_token = next((operand.role for operand in BY_TOKEN if operand.role in said), None)
        if by_token and any(role in said for role in ("positions", "position", "n_past")):
            return f"{by_token!r} has a row for each token. One that a position indexes is '{by_token}_table'."
        return super().conflict(said)

    def role_refusal(self, case: Case, roles: Collection[str]) -> str | None:
        if "n_past" in roles and "table_rows" not in case.given and not follow_each_other(case["positions"]):
            return "takes only positions that follow each other"
        return None

    def in_forms(self, case: Case, roles: Collection[str]) -> Mapping[str, Array | Number]:
        return {"n_past": int(case["positions"][0])} | tables_for(case, roles)

    def equivalent(self, case: Case) -> Case | None:
        """The case for a kernel that rotates queries and keys at once, with x as both. None if there is no such
        case."""
        return None if self.op.pieces else replace(case.having(y=case.x), op=QueryAndKeyRope())

    def assembled(self, case: Case, outputs: Sequence[Array]) -> Array:
        """Where its two results differ, at least one is off, so the one that is further from the truth counts."""
        queries, keys = np.hsplit(outputs[0], 2)
        if queries.tobytes() != keys.tobytes():
            exact = estimate(case).exact.reshape(queries.shape)
            queries = np.where(np.isnan(queries) | (np.abs(queries - exact) >= np.abs(keys - exact)), queries, keys)
        return np.ascontiguousarray(queries).reshape(case.out_shape)


class QueryAndKeyRopeSignature(RopeSignature, of=QueryAndKeyRope):
    def conflict(self, said: Collection[str]) -> str | None:
        if ("out" in said) != ("y_out" in said):
            return "args must have both 'out' and 'y_out', or neither."
        return super().conflict(said)
