"""JSON output. docs/reference/json.md lists the keys; within a schema number, keys are only ever added."""

import json
from dataclasses import asdict
from typing import Any

from parity.judge.result import Report
from parity.overwrite import checksum

LATER_SCHEMAS = {"bench": 2, "diff": 2, "replay": 2}


def schema_of(command: str) -> int:
    """The version of a command's JSON. It goes up when a key is removed or changes its meaning."""
    return LATER_SCHEMAS.get(command, 1)


def report_json(report: Report) -> dict[str, Any]:
    fits = {build.label: report.fitting_builds(build.label) for build in report.builds}
    return {"ok": report.ok, **asdict(report), "fits": fits, "unproved": report.unproved}


def json_text(document: dict[str, Any]) -> str:
    """The last key is a checksum of the others, which shows later whether someone edited the file."""
    return json.dumps({**document, "checksum": _checksum(document)}, indent=1) + "\n"


def is_unedited_json(content: bytes) -> bool:
    """False for a report with other data than parity wrote, or with text after it. Release 0.1.0 wrote no checksum."""
    try:
        document = json.loads(content)
    except ValueError:
        return False
    return document.pop("checksum", None) in (None, _checksum(document))


def _checksum(document: dict[str, Any]) -> str:
    return checksum(json.dumps(document).encode())
