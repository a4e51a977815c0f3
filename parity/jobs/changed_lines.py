"""The source lines that differ between two builds of ggml, and which of them no case ran."""

import difflib
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

from parity.native.line_coverage import line_ranges, manages_signals
from parity.native.line_table import SourceLine, read_sites, source_files
from parity.native.line_watch import LineWatch
from parity.subjects.ggml_files import base_library_of

SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".h", ".hpp", ".inc")
NEVER_CODE = re.compile(rb"[\s{}();]*(//.*|/\*.*\*/)?")  # blank, only brackets, or a comment


@dataclass(frozen=True)
class FileLines:
    file: str  # from the root of the changed build's source
    lines: tuple[tuple[int, int], ...]  # the first and the last of each run


@dataclass(frozen=True)
class ChangedLines:
    why_unknown: str | None = None  # with a reason, the other fields say nothing
    ran: tuple[FileLines, ...] = ()
    never_ran: tuple[FileLines, ...] = ()
    without_code: tuple[FileLines, ...] = ()  # macros, declarations, and what #if or the optimizer left out


class Unknowable(Exception):
    """The builds do not show which lines changed. The message says why."""


def _libraries_of(cpu_library: Path) -> list[Path]:
    return [library for library in (base_library_of(cpu_library), cpu_library) if library]


def _sources_of(cpu_library: Path) -> dict[Path, Path]:
    """Each source file that the build's debug info names, and a library that was made from it."""
    sources: dict[Path, Path] = {}
    for library in _libraries_of(cpu_library):
        if not (files := source_files(library)):
            raise Unknowable(f"{library} has no debug info. Compile both builds with -g")
        sources |= {Path(file): library for file in files}
    return sources


def _shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How many items two sequences have in common at their start."""
    return len(list(takewhile(bool, map(operator.eq, first, second))))


def _roots(old_files: Collection[Path], new_files: Collection[Path]) -> tuple[Path, Path]:
    """The two source trees: the folders below which the most files have the same path."""
    votes: Counter[tuple[Path, Path]] = Counter()
    for old, new in product(old_files, new_files):
        if old.name == new.name and old != new:
            shared = _shared_length(old.parts[::-1], new.parts[::-1])
            votes[Path(*old.parts[:-shared]), Path(*new.parts[:-shared])] += 1
    if not votes or max(votes.values()) <= len(set(old_files) & set(new_files)) // 2:
        raise Unknowable("both builds name the same source files. Build each from a checkout of its own")
    return votes.most_common(1)[0][0]


def _lines_of(file: Path) -> list[bytes]:
    try:
        return [line.strip() for line in file.read_bytes().splitlines()]
    except OSError as error:
        raise Unknowable(f"the source file {file} cannot be read ({error.strerror})") from error


def _new_lines(old: list[bytes], new: list[bytes]) -> Iterator[int]:
    """The numbers of the lines that were added or edited, other than those that cannot be code."""
    # difflib is slow on thousands of lines, and most changes leave both ends of a file alone.
    head = _shared_length(old, new)
    tail = _shared_length(old[head:][::-1], new[head:][::-1])
    matcher = difflib.SequenceMatcher(None, old[head : len(old) - tail], new[head : len(new) - tail], autojunk=False)
    for kind, _, _, start, end in matcher.get_opcodes():
        if kind != "equal":
            yield from (at + 1 for at in range(head + start, head + end) if not NEVER_CODE.fullmatch(new[at]))


def _changed_lines(base: Path, changed: Path) -> tuple[Path, set[SourceLine]]:
    """The root of the changed build's source, and its lines that the base's lacks."""
    old_sources, new_sources = _sources_of(base), _sources_of(changed)
    old_root, new_root = _roots(old_sources, new_sources)
    named = {file for file in new_sources if file.is_relative_to(new_root)}
    # Debug info does not name a header that holds only macros.
    beside = {file for folder in {file.parent for file in named} for file in folder.glob("*")}
    lines: set[SourceLine] = set()
    for new in sorted(named | {file for file in beside if file.suffix in SOURCE_SUFFIXES and file.is_file()}):
        old = old_root / new.relative_to(new_root)
        before, after = _lines_of(old) if old in old_sources or old.is_file() else [], _lines_of(new)
        if before == after:
            continue
        for file, library in ((old, old_sources.get(old)), (new, new_sources.get(new))):
            if library and file.stat().st_mtime > library.stat().st_mtime:
                raise Unknowable(f"{file} was edited after {library.name} was built. Build it again")
        lines.update(SourceLine(str(new), number) for number in _new_lines(before, after))
    return new_root, lines


class ChangeCoverage(ExitStack):
    """Made before the changed build's check, whose workers must arm `watches`. Each path is a libggml-cpu."""

    def __init__(self, base: Path, changed: Path) -> None:
        super().__init__()
        self.watches: tuple[LineWatch, ...] = ()
        self._why_unknown: str | None = None
        try:
            self._root, self._lines = _changed_lines(base, changed)
            self.watches = tuple(self._watches(changed))
        except Unknowable as why:
            self._why_unknown = str(why)

    def _watches(self, changed: Path) -> Iterator[LineWatch]:
        folder = Path(self.enter_context(TemporaryDirectory(prefix="parity-lines-")))
        files = {line.file for line in self._lines}
        for library in _libraries_of(changed):
            if files.isdisjoint(source_files(library)):
                continue
            if manages_signals(library):
                raise Unknowable(f"{library} handles signals itself, so it cannot have breakpoints")
            if not (sites := read_sites(library, files)):
                raise Unknowable(f"{library} has no symbol table, or its line table cannot be read")
            if chosen := [site for site in sites if not site.lines.isdisjoint(self._lines)]:
                yield LineWatch.start(library, base_library_of(library), chosen, folder / library.name)

    def result(self) -> ChangedLines:
        if self._why_unknown:
            return ChangedLines(self._why_unknown)
        ran: set[SourceLine] = set()
        for watch in self.watches:
            if (lines := watch.lines_run()) is None:
                return ChangedLines(
                    f"{watch.library} could not have breakpoints, which need a build that runs natively"
                )
            ran |= lines
        with_code = self._lines & {line for watch in self.watches for site in watch.sites for line in site.lines}
        return ChangedLines(None, *map(self._by_file, (with_code & ran, with_code - ran, self._lines - with_code)))

    def _by_file(self, lines: Iterable[SourceLine]) -> tuple[FileLines, ...]:
        numbers = defaultdict(list)
        for line in sorted(lines):
            numbers[str(Path(line.file).relative_to(self._root))].append(line.number)
        return tuple(
            FileLines(file, tuple((run[0], run[-1]) for run in line_ranges(found))) for file, found in numbers.items()
        )
