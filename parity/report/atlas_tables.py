"""The atlas as tables of letters: within an op, references that have the same letter have the same bits."""

from dataclasses import dataclass
from string import ascii_uppercase

from parity.jobs.atlas import Agreement, Atlas, Entry
from parity.ops import op_named
from parity.ops.base import PATHS, InLlama, parse_reference


@dataclass(frozen=True)
class Answer:
    number: int
    agreement: Agreement

    @property
    def letter(self) -> str:
        round_, place = divmod(self.number, len(ascii_uppercase))
        return ascii_uppercase[place] + (str(round_ + 1) if round_ else "")

    @property
    def share(self) -> str:
        return share_text(self.agreement.share_differing)


@dataclass(frozen=True)
class Row:
    name: str
    answers: list[Answer]
    by_reference: dict[str, Answer]
    wrong: frozenset[str]  # the references that are outside the bound

    @property
    def others(self) -> list[Agreement]:
        """The answers after the first that are inside the bound."""
        return [answer.agreement for answer in self.answers[1:] if self.wrong.isdisjoint(answer.agreement.references)]

    @property
    def shares(self) -> str:
        shares = sorted(other.share_differing for other in self.others)
        return " to ".join(dict.fromkeys(map(share_text, shares[:1] + shares[-1:])))

    @property
    def largest_difference(self) -> str:
        sizes = [other.largest_difference for other in self.others if other.largest_difference is not None]
        return size_text(max(sizes, default=None))


@dataclass(frozen=True)
class Family:
    title: str
    rows: list[Row]
    builds: dict[str, list[str]]  # by path, those that have it


def share_text(share: float) -> str:
    return f"{share:.0%}" if share >= 0.005 else "<1%"


def size_text(size: float | None) -> str:
    if size is None:
        return ""
    return f"{size:.0e}" if size else "0"


def _row(entry: Entry) -> Row:
    shares_its_table = InLlama.of(op_named(entry.op)).family == InLlama.family
    answers = [Answer(number, agreement) for number, agreement in enumerate(entry.classes)]
    return Row(
        entry.op if shares_its_table else entry.op.partition(" ")[2],
        answers,
        {reference: answer for answer in answers for reference in answer.agreement.references},
        frozenset(name for outlier in entry.outliers if not outlier.excuse for name in outlier.references),
    )


def families(atlas: Atlas) -> list[Family]:
    """The rows of the ops that have more than one answer, grouped by family."""
    rows: dict[str, list[Row]] = {}
    for entry in atlas.entries:
        if len(entry.classes) > 1:
            rows.setdefault(InLlama.of(op_named(entry.op)).family, []).append(_row(entry))
    found = []
    for title, members in rows.items():
        present = {reference for row in members for reference in row.by_reference}
        builds = {
            path: [fingerprint.build for fingerprint in atlas.fingerprints if f"{fingerprint.build}/{path}" in present]
            for path in PATHS
        }
        found.append(Family(title, members, {path: names for path, names in builds.items() if names}))
    return found


def uniform_ops(atlas: Atlas) -> dict[str, list[str]]:
    """The types of the ops that have one answer, by section. One that few builds ran is followed by their names."""
    by_section: dict[str, list[str]] = {}
    for entry in atlas.entries:
        if len(entry.classes) == 1:
            section, _, name = entry.op.partition(" ")
            builds = dict.fromkeys(parse_reference(text).build for text in entry.classes[0].references)
            if 2 * len(builds) < len(atlas.fingerprints):
                name += f" ({', '.join(builds)})"
            by_section.setdefault(section, []).append(name)
    return by_section
