"""An export of a library, and its line in a draft."""

from dataclasses import dataclass, field
from typing import Any

from parity.init.names import Name
from parity.init.prototypes import Prototype


@dataclass(frozen=True)
class Export:
    symbol: str
    name: Name
    prototype: Prototype | None
    is_in_ggml: bool = False

    @property
    def declaration(self) -> str | None:
        return str(self.prototype) if self.prototype else None

    @property
    def title(self) -> str:
        return self.prototype.name if self.prototype else self.symbol


@dataclass(frozen=True)
class Entry:
    name: str  # the symbol, unless `keys` has that
    section: str
    prototype: str | None
    keys: dict[str, Any]
    guesses: list[str] = field(default_factory=list)
    why: str = ""  # it is commented out
    note: str = ""  # what a probe saw of an active line


@dataclass(frozen=True)
class Unplaced:
    symbol: str
    prototype: str | None
    why: str


@dataclass(frozen=True)
class Draft:
    builds: dict[str, str]
    init: list[str]
    kernels: list[Entry]
    commented: list[Entry]
    unplaced: list[Unplaced]
    probed: bool = False
