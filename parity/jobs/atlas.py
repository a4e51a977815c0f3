"""Which builds and paths of llama.cpp agree with each other, op by op, and which are outside the bound."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from parity.arrays import differing
from parity.errors import ParityError
from parity.judge.case_judge import CaseJudge
from parity.judge.compare import first_mismatch
from parity.judge.result import Mismatch
from parity.ops import all_ops
from parity.ops.base import Case, Op, Reference
from parity.ops.suite import Suite
from parity.progress import Progress, no_progress
from parity.reference.dump import Dump, Stored, case_of, op_of, read_dump
from parity.reference.llama import Fingerprint, find_llama
from parity.reference.oracle import Recorded, embedded_dump
from parity.reference.record import record
from parity.selection import EVERYTHING, Selection

Outputs = list[tuple[Case, Mapping[Reference, Stored]]]


@dataclass(frozen=True)
class Agreement:
    """References with the same bits on every case that they can all run. Distances are from the op's first class."""

    references: tuple[str, ...]
    share_differing: float  # of the values that the dump holds whole
    largest_difference: float | None  # on the real case, as a share of its largest output


@dataclass(frozen=True)
class Outlier:
    """References whose output is no rounding of the right answer."""

    references: tuple[str, ...]
    first: Mismatch
    excuse: str | None  # set where llama.cpp never meets such input


@dataclass(frozen=True)
class Entry:
    op: str
    classes: tuple[Agreement, ...]
    outliers: tuple[Outlier, ...]


@dataclass(frozen=True)
class Atlas:
    entries: tuple[Entry, ...]
    fingerprints: tuple[Fingerprint, ...]
    failures: tuple[str, ...]


def _classes(recorded: Outputs) -> list[list[Reference]]:
    """Groups the references that give the same bits on the recorded cases."""
    classes: list[list[Reference]] = []
    for reference in sorted(
        {reference for _, outputs in recorded for reference in outputs}, key=lambda reference: reference.rank
    ):
        for members in classes:
            if all(
                outputs.get(members[0], outputs[reference]) == outputs[reference]
                for _, outputs in recorded
                if reference in outputs
            ):
                members.append(reference)
                break
        else:
            classes.append([reference])
    return classes


def _agreement(members: list[Reference], base: Reference, recorded: Outputs) -> Agreement:
    """How far the outputs of one class of references lie from those of `base`."""
    compared, changed, largest = 0, 0, None
    for case, outputs in recorded:
        if base in outputs and members[0] in outputs and outputs[base].is_whole:
            ours, theirs = outputs[members[0]].values(case), outputs[base].values(case)
            compared, changed = compared + ours.size, changed + int(differing(ours, theirs).sum())
            if case.name == "real" and ours.dtype == np.float32:
                largest = float(np.abs(ours - theirs).max() / np.abs(theirs).max())
    return Agreement(tuple(map(str, members)), changed / max(1, compared), largest)


def _outliers(recorded: Outputs) -> list[Outlier]:
    """The references whose recorded outputs are outside the bound, grouped by the excuse that the case gives."""
    found: dict[str | None, dict[Reference, Mismatch]] = {}
    for case, outputs in recorded:
        judge = CaseJudge(case, Recorded(Dump()))
        for stored in {stored for stored in outputs.values() if stored.is_whole}:
            judged = judge.soundness(got := stored.values(case), None)
            if judged.bad is not None and judged.ideal is not None:
                mismatch = first_mismatch(case, got, judged.ideal, judged.bad)
                for reference in (candidate for candidate in outputs if outputs[candidate] == stored):
                    found.setdefault(case.advisory, {}).setdefault(reference, mismatch)
    outliers = []
    for excuse, mismatches in found.items():
        # What is wrong on ordinary input needs no second mention.
        named = sorted(
            (reference for reference in mismatches if not excuse or reference not in found.get(None, ())),
            key=lambda reference: reference.rank,
        )
        if named:
            outliers.append(Outlier(tuple(map(str, named)), mismatches[named[0]], excuse))
    return outliers


def _entry(op: Op, recorded: Outputs) -> Entry:
    # Ties would mix the activation quantizers, which have entries of their own, into the matmuls.
    ordinary = [(case, outputs) for case, outputs in recorded if not (case.advisory or case.floats_only)]
    classes = _classes(ordinary)
    agreements = tuple(_agreement(members, classes[0][0], ordinary) for members in classes)
    return Entry(str(op), agreements, tuple(_outliers(recorded)))


def make_atlas(dump: Dump, selection: Selection = EVERYTHING, progress: Progress = no_progress) -> Atlas:
    selection.require_matches(name for key in dump.outputs for name in (op_of(key), case_of(key)))
    entries, ops = [], [op for op in all_ops() if selection.may_take(str(op), further=Suite().tensor_names)]
    for done, op in enumerate(ops):
        progress(done, len(ops), str(op))
        cases = (case for case in Suite().cases(op) if selection.takes(str(op), case.name))
        if recorded := [(case, outputs) for case in cases if (outputs := dump.outputs_for(case))]:
            entries.append(_entry(op, recorded))
    if not entries:
        raise ParityError("Nothing to show: no recorded case matches -k.")
    return Atlas(tuple(entries), tuple(dump.fingerprints.values()), tuple(dump.left_out))


def atlas_of(
    llama: Path | None = None,
    dumps: Path | None = None,
    builds: Sequence[str] = (),
    selection: Selection = EVERYTHING,
    progress: Progress = no_progress,
) -> Atlas:
    """The atlas of a live llama.cpp, of a dump or, if neither is given, of the embedded dump."""
    if llama and dumps:
        raise ParityError("Give --llama or --dumps, not both.")
    if builds and not llama:
        raise ParityError("--builds chooses among the builds of --llama. Give that too.")
    if llama:
        return make_atlas(
            record(find_llama(llama), Suite(), builds or ["all"], selection, progress), selection, progress
        )
    return make_atlas(read_dump(dumps) if dumps else embedded_dump(), selection, progress)
