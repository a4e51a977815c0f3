"""Faults in how a product is routed. Any other is sought by matmul's experiments, on the kernel with one expert."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from parity.arrays import Array, first_place, unwritten
from parity.faults.indexing import misread_axes
from parity.faults.operands import wrong_operands
from parity.faults.rewrite import Input
from parity.ops.base import (
    ROOMY,
    Case,
    CaseMaker,
    Diagnosis,
    Experiments,
    Finding,
    Lab,
    Layout,
    Rewrite,
    Sizes,
    fitting,
    require,
)
from parity.ops.experts.products import X_ROLES, lines_of, product_of
from parity.ops.experts.routing import IDS
from parity.ops.matmul import MatmulDiagnostics
from parity.ops.matmul.lab import MatmulLab
from parity.words import counted, ranges

PROBE = {"experts": 7, "used": 3, "tokens": 5, "rows": 16}
SIZES = ("tokens", "experts", "x_rows")  # that a kernel may take for the stride of ids
READ_BY_SLOT = "read row token * x_rows + slot % x_rows of x"
WRITE_BY_SLOT = "write out[(token * used + slot) * rows + row]"


class _OneExpert:
    """The kernel as a plain matmul: every token's first slot goes to expert 0."""

    def __init__(self, lab: Lab) -> None:
        self._op, self._kernel = lab.op, lab.kernel
        self.judge, self.expected = lab.kernel.judge, lab.kernel.expected
        self._least = lab.kernel.fitted({**lab.case.sizes, "experts": 1, "used": 1, "x_rows": 1})

    def _routed(self, case: Case) -> Case:
        x = {role: case[role][:, None].repeat(self._least["x_rows"], axis=1) for role in X_ROLES if role in case}
        ids = np.tile(np.arange(self._least["used"], dtype=np.int32), (case.tokens, 1))
        w = case["w"][None].repeat(self._least["experts"], axis=0)
        return replace(case, op=self._op, operands={"w": w, "ids": ids, **x}, fixed=False)

    def takes(self, case: Case) -> bool:
        return "bias" not in case and self._kernel.takes(self._routed(case))

    def fitted(self, sizes: Sizes) -> Sizes:
        return self._kernel.fitted({**self._least, **sizes})

    def output(self, case: Case, layout: Layout = ROOMY) -> Array:
        return np.ascontiguousarray(self._kernel.output(self._routed(case), layout)[:: self._least["used"]])

    def attempt(self, case: Case) -> Array | None:
        output = self._kernel.attempt(self._routed(case))
        return None if output is None else np.ascontiguousarray(output[:: self._least["used"]])


def _of_first_expert(finding: Finding) -> Finding:
    """What it shows of the expert with the first marked output."""
    line = 0 if finding.bad is None else first_place(finding.bad)[0]
    expert = finding.case["ids"].flat[line]
    lines = lines_of(finding.case, expert)
    output, bad, ideal = (
        None if array is None else array[lines] for array in (finding.output, finding.bad, finding.ideal)
    )
    return replace(finding, case=product_of(finding.case, expert), output=output, bad=bad, ideal=ideal)


class ExpertsLab(Lab):
    @cached_property
    def plain(self) -> MatmulLab:
        findings = [_of_first_expert(finding) for finding in self.history.findings if not finding.case.picks]
        history = replace(self.history, findings=findings)
        return MatmulLab(_OneExpert(self), self.x_format, _of_first_expert(self.finding), history)

    @cached_property
    def fails_with_one_expert(self) -> bool:
        return not self.plain.is_right(self.plain.case)


def _each_slot_its_row(case: Case, rows: Array) -> Case:
    """`rows` [tokens, used] counts through all the rows of x."""
    return case.having(**{role: case[role].reshape(-1, case[role].shape[-1])[rows] for role in X_ROLES})


def _reading_rows(choose: Callable[[Array, Array, Case], Array], case: Case) -> Case:
    token, slot = map(np.asarray, np.indices(case["ids"].shape))
    return _each_slot_its_row(case, choose(token, slot, case) % (case.tokens * case.sizes["x_rows"]))


def _writing_lines(choose: Callable[[Array], Array], case: Case) -> Case:
    ids, x_rows = case["ids"], case.sizes["x_rows"]
    token, slot = np.divmod(choose(ids).reshape(ids.shape), ids.shape[1])
    return _each_slot_its_row(case, token * x_rows + slot % x_rows).having(ids=ids[token, slot])


def misroutings() -> Iterator[Rewrite]:
    """Wrong experts, wrong rows of x, and outputs in the wrong places."""
    rows_read: dict[str, Callable[[Array, Array, Case], Array]] = {
        "takes a token's first row of x for all its slots": lambda token, slot, case: token * case.sizes["x_rows"],
        "takes row `token` of x, as if the slots shared it": lambda token, slot, case: token,
        "takes row `slot` of x for every token": lambda token, slot, case: slot,
        "reads x transposed, as [x_rows, tokens]": lambda token, slot, case: (
            slot % case.sizes["x_rows"] * case.tokens + token
        ),
    }
    lines_written: dict[str, Callable[[Array], Array]] = {
        "leaves the outputs grouped by expert, and does not put them back": lambda ids: np.argsort(
            ids, axis=None, kind="stable"
        ),
        "writes out as [used, tokens, rows]": lambda ids: np.arange(ids.size).reshape(ids.shape).T,
    }
    ids = Input(IDS.role, IDS.axes, "indices")
    yield from (replace(fault, in_audit=False) for fault in (*wrong_operands([ids]), *misread_axes(ids, SIZES)))
    for detail, rows in rows_read.items():
        yield Rewrite("input", "operand", detail, partial(_reading_rows, rows), READ_BY_SLOT, in_audit=False)
    for detail, lines in lines_written.items():
        rewrite = partial(_writing_lines, lines)
        yield Rewrite("input", "misplaced-output", detail, rewrite, WRITE_BY_SLOT, in_audit=False)


def _a_row_for_each_slot(lab: ExpertsLab) -> Diagnosis | None:
    """A diagnosis if the kernel expects a row of x for each slot. It is given one for each token, and its first slots
    then show whether it expects more."""
    sizes = lab.kernel.fitted({**lab.case.sizes, **PROBE, "used": 2, "tokens": 2, "k": lab.unit})
    case = replace(CaseMaker.of(lab.op).random(lab.noise, sizes), fixed=False)
    require(sizes["x_rows"] == 1 < sizes["used"] and lab.kernel.takes(case))
    if not lab.explains(case.having(ids=case["ids"].reshape(-1, 1)[: case.tokens]), lab.output(case)[: case.tokens]):
        return None
    fix = 'if it is meant to, put fixed = { x_rows = "used" } in the manifest'
    return Diagnosis("arguments", "takes a row of x for each slot, where the slots share one", fix)


def _arrivals(ids: Array) -> Array:
    """For each slot, how many before it have the same expert."""
    order = np.argsort(ids, axis=None, kind="stable")
    in_order, arrivals = ids.take(order), np.empty(ids.size, int)
    arrivals[order] = np.arange(ids.size) - np.searchsorted(in_order, in_order)
    return arrivals


def _is_right_among_more_tokens(lab: ExpertsLab) -> bool:
    """Whether the case is right once it has as many tokens as it had slots. The new ones go to new experts."""
    case, (tokens, used), experts = lab.case, lab.case["ids"].shape, lab.case.sizes["experts"]
    more = case.take(tokens=np.arange(tokens * used) % tokens, experts=np.arange(experts + used) % experts)
    more["ids"][tokens:] = experts + np.arange(used)
    return lab.kernel.takes(more) and lab.is_right(more)


def _is_right_without_repeats(lab: ExpertsLab) -> bool:
    """Whether the case is right once each later slot of a token with the same expert goes to a copy of that expert."""
    case, ids, experts = lab.case, lab.case["ids"], lab.case.sizes["experts"]
    earlier = np.tril(ids[:, :, None] == ids[:, None, :], -1).sum(axis=2)
    distinct, new_ids = np.unique(np.append(np.arange(experts), ids + experts * earlier), return_inverse=True)
    apart = case.take(experts=distinct % experts).having(ids=new_ids[experts:].reshape(ids.shape).astype(np.int32))
    return lab.kernel.takes(apart) and lab.is_right(apart)


def _use_of_experts(lab: ExpertsLab) -> Diagnosis | None:
    """Whether the wrong slots are just those that a rule about the ids picks out, and mending the ids cures them."""
    case, bad = lab.case, lab.bad.any(axis=1)
    ids, experts, arrivals = case["ids"], case.sizes["experts"], _arrivals(case["ids"])
    fate = "not written" if unwritten(lab.got)[lab.bad].all() else "wrong"
    repeated = (ids[:, :, None] == ids[:, None, :]).sum(axis=2) > 1
    needs_repeats = repeated.any() and _is_right_without_repeats(lab)
    if needs_repeats and np.bincount(ids.ravel()).max() > case.tokens and _is_right_among_more_tokens(lab):
        detail = "has room for only as many slots of an expert as there are tokens: with further tokens, it is right"
        return Diagnosis("length-limit", detail, "give each expert's list room for tokens * used slots")
    if needs_repeats and repeated.ravel()[bad].all() and not lab.fails_with_one_expert:
        detail = f"where a token has one expert in two slots, the output is {fate}"
        return Diagnosis("value-dependent", detail, "go by slot, and do not search a token's ids for the expert")
    most = int(arrivals[bad].min())
    if most > 1 and (bad == (arrivals >= most)).all():
        # Leftovers of a tile look the same in one case, but a longer run of full tiles is then right.
        plain = lab.plain.case
        longer = plain.take(tokens=np.arange(2 * most) % plain.tokens)
        if not lab.plain.is_right(longer):
            return Diagnosis("length-limit", f"takes {counted(most, 'token')} for an expert; any more are {fate}")
    require(not lab.fails_with_one_expert)
    first = int(ids.ravel()[bad].min())
    if not first or (bad != (ids.ravel() >= first)).any():
        return None
    in_use, packed = np.unique(ids, return_inverse=True)
    gapless = case.having(w=case["w"][in_use], ids=packed.reshape(ids.shape).astype(np.int32))
    if first > in_use.searchsorted(first) and lab.kernel.takes(gapless):
        # With the experts moved down, a fault in the higher ids would vanish too. So every id is tried in use.
        every = case.take(tokens=np.arange(experts) % case.tokens)
        every = every.having(ids=(np.add(*np.indices(every["ids"].shape)) % experts).astype(np.int32))
        if lab.is_right(every):
            detail = f"is right when every expert has a token; the experts after an unused one are {fate}"
            return Diagnosis("value-dependent", detail, "go on past an expert that has no token")
    at_zero = case.having(w=np.roll(case["w"], -first, axis=0), ids=((ids - first) % experts).astype(np.int32))
    still_bad = lab.judge(at_zero, lab.output(at_zero)).bad
    if still_bad is not None and still_bad[lines_of(case, first)].any():
        return None
    detail = f"is right for expert 0, but with the same weights as {ranges('expert', [first])} the output is {fate}"
    second = case.having(w=np.roll(case["w"], 1 - first, axis=0), ids=((ids + 1 - first) % experts).astype(np.int32))
    wrong_as_second = lab.judge(second, lab.output(second)).bad
    if wrong_as_second is None or not wrong_as_second[lines_of(case, first)].any():  # a stride would show in expert 1
        return Diagnosis("value-dependent", detail, is_partial=True)
    return Diagnosis("stride", detail, "find an expert's weights at id * rows * the bytes of a row, in 64 bits")


def _with_one_expert(experiment: Callable[[MatmulLab], Diagnosis | None], lab: ExpertsLab) -> Diagnosis | None:
    require(lab.fails_with_one_expert)
    return experiment(lab.plain)


EXPERIMENTS: Experiments = {
    "how it reads x, and where it writes": fitting.other_inputs,
    "how it reads ids": fitting.misread_inputs,
    "repeated, unused and much used experts": _use_of_experts,
    **{subject: partial(_with_one_expert, experiment) for subject, experiment in MatmulDiagnostics.experiments.items()},
}
OVERRUN_EXPERIMENTS: Experiments = {
    "a row of x for each slot": _a_row_for_each_slot,
    "how it reads x": fitting.other_inputs,
    "how it reads ids": fitting.misread_inputs,
    **{
        subject: partial(_with_one_expert, experiment)
        for subject, experiment in MatmulDiagnostics.overrun_experiments.items()
    },
}
