"""Runs the command line as a user does."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory


@dataclass
class Run:
    status: int
    out: str
    err: str
    json: dict | None

    @property
    def by_kernel(self):
        return {result["kernel"]: result for result in self.json["results"]}


def run_parity(*arguments, **options):
    with TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        command = [sys.executable, "-m", "parity", *map(str, arguments), "--json", report]
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert "Traceback" not in done.stderr, done.stderr
        return Run(
            done.returncode, done.stdout, done.stderr, json.loads(report.read_text()) if report.exists() else None
        )
