"""Reads the JSON of a command back, so that one page can show several."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from parity.errors import ParityError
from parity.files import read_at_most
from parity.jobs.atlas import Atlas
from parity.jobs.audit.results import Audit
from parity.jobs.replay.results import Replay
from parity.jobs.verify.results import Verification
from parity.judge.result import Report
from parity.report.as_json import schema_of
from parity.verdicts import Verdict

LARGEST_FILE = 256 << 20


@dataclass(frozen=True)
class Rate:
    name: str
    rate: float
    spread: float


@dataclass(frozen=True)
class BenchResult:
    kernel: str
    build: str
    section: str
    rows: int
    k: int
    tokens: int
    verdict: Verdict
    ok: bool
    detail: str
    unit: str
    ours: Rate | None
    peer: Rate | None
    ratio: float | None


@dataclass(frozen=True)
class BenchBuild:
    build: str
    not_measured: str | None
    peer: str | None


@dataclass(frozen=True)
class Bench:
    """What the charts need of a benchmark's JSON."""

    cpu: str
    cores: int
    rounds: int
    load: tuple[float, float]
    builds: tuple[BenchBuild, ...]
    results: tuple[BenchResult, ...]


Document = Report | Audit | Atlas | Bench | Verification
KINDS: dict[str, type[Document]] = {
    "check": Report,
    "replay": Replay,
    "atlas": Atlas,
    "bench": Bench,
    "audit": Audit,
    "verify": Verification,
}


def from_json(document: dict[str, Any]) -> Document:
    return msgspec.convert(document, KINDS[document["command"]])


def _refuse_constant(word: str) -> None:
    raise ValueError(f"{word} is not a JSON number")


def read_document(path: Path) -> Document:
    wanted = f"Give a file written by --json of parity {', '.join(KINDS)}."
    if (content := read_at_most(path, LARGEST_FILE)) is None:
        raise ParityError(f"{path} is larger than the limit of {LARGEST_FILE >> 20} MiB. {wanted}")
    try:
        document = json.loads(content, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise ParityError(f"{path} is not JSON: {error}. {wanted}") from None
    if not isinstance(document, dict) or document.get("command") not in list(KINDS):
        raise ParityError(f"{path} holds nothing that the page can show. {wanted}")
    if (found := document.get("schema")) != (schema := schema_of(document["command"])):
        raise ParityError(f"{path} has schema {found!r}, and this parity reads {schema}. Run its command again.")
    try:
        return from_json(document)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ParityError(f"{path} is damaged: {error}. Run the command again.") from None
