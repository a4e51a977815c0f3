"""Options and output that several commands have."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated, NoReturn

from rich.console import Console
from rich.text import Text
from typer import Argument, Exit, Option

from parity.errors import ParityError
from parity.reference.installed import installed_llama
from parity.reference.llama import find_llama
from parity.report.fitting import fitted, terminal_width
from parity.report.wording import one_line, printable

Model = Annotated[str | None, Argument(help="A GGUF model: a path, or hf://ORG/REPO/FILE.gguf. Default: the fixture.")]
Kernels = Annotated[Path | None, Option("--kernels", help="The library's manifest. Default: our own kernels.")]
Lib = Annotated[list[str] | None, Option("--lib", help="A library to check: PATH or LABEL=PATH. May be repeated.")]
Isa = Annotated[list[str] | None, Option("--isa", help="Only these builds, as a comma list.")]
Llama = Annotated[Path | None, Option("--llama", help="A llama.cpp: an install prefix, build tree or library folder.")]
Select = Annotated[
    list[str] | None,
    Option("-k", help="Only what matches, like 'q8_0 and not long'. Repeated, it takes what any matches."),
]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show each failure, a table of all results, and whole lists.")]
Require = Annotated[list[str] | None, Option("--require", help="Exit 2 unless these builds ran: a comma list, or all.")]
Accept = Annotated[list[str] | None, Option("--accept", help="Verdicts that pass besides exact, as a comma list.")]
Timeout = Annotated[float, Option(min=1, max=86400, help="Seconds after which a small call counts as hung.")]
KnownFailures = Annotated[Path | None, Option("--known-failures", help="A file that lists failures which are to pass.")]
WriteKnownFailures = Annotated[
    Path | None, Option("--write-known-failures", help="List this run's failures in a file for --known-failures.")
]
BatchSequence = Annotated[int | None, Option("--sequence", help="In arrays of a batch, only this sequence, from 0.")]
JsonFile = Annotated[Path | None, Option("--json", help="Also write the results to this JSON file.")]
JunitFile = Annotated[Path | None, Option("--junit", help="Also write JUnit XML, with a test for each result.")]
MarkdownFile = Annotated[Path | None, Option("--markdown", help="Also write a summary in Markdown.")]
HtmlFile = Annotated[Path | None, Option("--html", help="Also write one self-contained HTML page.")]


def library_paths(libraries: list[str] | None) -> list[str]:
    """Each --lib, with and without what may be its label."""
    return [path for library in libraries or () for path in (library, library.partition("=")[2])]


def llama_or_installed(llama: Path | None, require: Callable[[Path], object] = find_llama) -> Path:
    """The llama.cpp that --llama names, or else an installed one, for a command that cannot do without."""
    if llama is None:
        llama = installed_llama(require)
        print(one_line(f"parity: using the llama.cpp in {llama}; --llama names another"), file=sys.stderr)
    return llama


def conclude(view: Text, write: Callable[[], None], status: int, unproved: Sequence[str] = ()) -> NoReturn:
    """Ends a command that has a verdict. It writes the reports first, so that it shows no pass before an error."""
    refusals = _refusals(write)
    if refusals and status == 0:
        raise ParityError("\n".join([*refusals, "The run itself found no fault."]))
    show(view)
    _exit(status, unproved, refusals)


def present(view: Text, write: Callable[[], None], status: int = 0, unproved: Sequence[str] = ()) -> NoReturn:
    """Ends a command that shows measurements. They are worth having even if a report then cannot be written."""
    show(view)
    _exit(status, unproved, _refusals(write))


def _refusals(write: Callable[[], None]) -> list[str]:
    try:
        write()
    except ParityError as error:
        return [str(error)]
    return []


def _exit(status: int, unproved: Sequence[str], refusals: Sequence[str]) -> NoReturn:
    """A fault keeps its status 1 whatever else went wrong. With status 2, the reasons go to standard error."""
    if status == 1:
        for refusal in refusals:
            print(f"parity: {printable(refusal)}", file=sys.stderr)
    elif status == 2 or refusals:
        raise ParityError("\n".join([*unproved, *refusals]))
    raise Exit(status)


def show(view: Text) -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Rich exits on a closed pipe, but the files are still to be written and the exit status is the verdict's.
    with suppress(SystemExit):
        Console(soft_wrap=True, highlight=False).print(fitted(view, terminal_width()))
