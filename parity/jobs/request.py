"""What a check is asked to do."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from parity.errors import ParityError, nearest
from parity.native.line_watch import LineWatch
from parity.ops.base import PART
from parity.selection import comma_list, selecting
from parity.subjects.library import DEFAULT_TIMEOUT
from parity.verdicts import VERDICTS, Verdict


@dataclass(frozen=True, kw_only=True)
class Request:
    """The options of `parity check`, by the same names; `select` is -k."""

    model: str | Path | None = None
    kernels: str | Path | None = None
    lib: Sequence[str | Path] = ()
    isa: Sequence[str] = ()
    against: Sequence[str] = ()
    llama: str | Path | None = None
    dumps: str | Path | None = None
    select: str = ""
    seed: int = 0
    all_rows: bool = False
    require: Sequence[str] = ()
    accept: Sequence[str] = ()
    timeout: float = DEFAULT_TIMEOUT
    reproducers: str | Path | None = None
    effort: str | None = None
    backend: str | None = None
    known_failures: str | Path | None = None
    lists_failures: bool = False  # for --write-known-failures
    line_watches: Sequence[LineWatch] = ()  # no option: `compare` learns from these which changed lines ran

    @classmethod
    def of(cls, **options: Any) -> Self:
        """A request from keyword options. It takes a comma list, or one library, wherever a sequence is wanted."""
        known = [option.name for option in fields(cls)]
        for name, value in options.items():
            if name not in known:
                raise ParityError(f"Unknown option {name!r}. {nearest(name, known)}")
            if name == "lib":
                options[name] = [value] if isinstance(value, str | Path) else value or ()
            elif name in ("isa", "against", "require", "accept"):
                options[name] = comma_list([value] if isinstance(value, str) else value)
        return cls(**options)

    def command(self, kernel: str, build: str, case: str | None) -> str:
        """The command that repeats one failure."""
        words = ["parity", "check"]
        if self.model:
            words.append(str(self.model))
        valued = {
            "--kernels": self.kernels,
            "--against": ",".join(self.against),
            "--backend": self.backend,
            "--llama": self.llama,
            "--dumps": self.dumps,
            "--seed": self.seed,
            "--timeout": self.timeout if self.timeout != DEFAULT_TIMEOUT else None,
            "--effort": self.effort,
            "--known-failures": self.known_failures,
        }
        for option, value in (*valued.items(), *(("--lib", library) for library in self.lib)):
            if value:
                words += [option, str(value)]
        if self.all_rows:
            words.append("--all-rows")
        if not self.backend:
            words += ["--isa", build]
        return shlex.join([*words, "-k", selecting(kernel, (case or "").removesuffix(PART))])


def accepted_verdicts(names: Sequence[str]) -> tuple[Verdict, ...]:
    for name in names:
        if name not in VERDICTS:
            raise ParityError(f"--accept: there is no verdict {name!r}. {nearest(name, VERDICTS)}")
    return tuple(verdict for verdict in VERDICTS if verdict in names)
