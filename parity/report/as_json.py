"""JSON output. docs/commands.md lists the keys; within a schema number, keys are only ever added."""

import json
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from parity.files import whole_or_nothing
from parity.judge.result import Report

SCHEMA = 1
STDOUT = 1


def report_json(report: Report) -> dict[str, Any]:
    fits = {build.label: report.fitting_builds(build.label) for build in report.builds}
    return {"schema": SCHEMA, "ok": report.ok, **asdict(report), "fits": fits}


def _is_stdout(path: Path) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(STDOUT))
    except OSError:
        return False


def write_text(path: Path, text: str) -> None:
    if _is_stdout(path):  # as in `--markdown /dev/stdout >> log`, where a new file would replace the log
        with suppress(BrokenPipeError), open(STDOUT, "wb", closefd=False) as stdout:
            stdout.write(text.encode(errors="backslashreplace"))
        return
    with whole_or_nothing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def json_text(document: dict[str, Any]) -> str:
    return json.dumps(document, indent=1) + "\n"


def write_json(path: Path, document: dict[str, Any]) -> None:
    write_text(path, json_text(document))
