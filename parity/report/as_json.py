"""JSON output. docs/commands.md lists the keys; within a schema number, keys are only ever added."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from parity.files import whole_or_nothing
from parity.judge.result import Report

SCHEMA = 1


def report_json(report: Report) -> dict[str, Any]:
    fits = {build.label: report.fitting_builds(build.label) for build in report.builds}
    return {"schema": SCHEMA, "ok": report.ok, **asdict(report), "fits": fits}


def write_text(path: Path, text: str) -> None:
    with whole_or_nothing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def json_text(document: dict[str, Any]) -> str:
    return json.dumps(document, indent=1) + "\n"


def write_json(path: Path, document: dict[str, Any]) -> None:
    write_text(path, json_text(document))
