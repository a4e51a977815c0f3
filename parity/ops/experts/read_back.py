"""Reads back which expert and which row of x each slot got, by searching all their products for its output."""

import numpy as np

from parity.ops.base import Diagnosis, Lab, require, size_text
from parity.ops.base.witnesses import case_like, telling_witness
from parity.words import counted

LEAST_ROWS = 8  # fewer outputs may match another product by chance
MOST_SLOTS, MOST_PRODUCTS = 64, 1 << 23
ALIKE = 0.03  # relative, which allows for a kernel that does not quantize its activations


def routes(lab: Lab) -> Diagnosis | None:
    failing = telling_witness(lab).case
    # A generated case has copies of a few experts and rows, which could not be told apart.
    sizes = lab.kernel.fitted(failing.sizes | {"rows": max(failing.rows, LEAST_ROWS)})
    case = case_like(failing, sizes, lab.noise).having(ids=failing["ids"])
    experts, x_rows, used = (sizes[axis] for axis in ("experts", "x_rows", "used"))
    require(lab.kernel.takes(case) and experts * case.tokens * x_rows * case.rows <= MOST_PRODUCTS)
    got = lab.output(case)
    if (bad := lab.judge(case, got).bad) is None:
        return None
    w = lab.format.dequantize(case["w"].reshape(experts * case.rows, -1))
    products = (case["x_float"].reshape(-1, case.k) @ w.T).reshape(-1, experts, case.rows)
    lines, misrouted = np.flatnonzero(bad.any(axis=1))[:MOST_SLOTS], []
    for line in lines:
        distances = np.linalg.norm(products - got[line], axis=-1) / np.linalg.norm(got[line])
        row, expert = np.unravel_index(np.nan_to_num(distances, nan=1).argmin(), distances.shape)
        token, slot = divmod(int(line), used)
        right = int(case["ids"][token, slot]), token * x_rows + slot % x_rows
        if distances[row, expert] < ALIKE and (expert, row) != right:
            misrouted.append((token, slot, (int(expert), int(row)), right))
    if 2 * len(misrouted) < len(lines):
        return None
    names = [
        name for at, name in enumerate(("expert", "row of x")) if any(one[2][at] != one[3][at] for one in misrouted)
    ]
    examples = "; ".join(
        f"slot {slot} of token {token} gets expert {taken[0]} and row {taken[1]}, not {right[0]} and {right[1]}"
        for token, slot, taken, right in misrouted[:3]
    )
    slots = counted(int(bad.any(axis=1).sum()), "slot")
    detail = f"takes the wrong {' and '.join(names)} in {slots}: with {size_text(case)}, {examples}"
    return Diagnosis("wrong-route", detail, is_partial=True)
