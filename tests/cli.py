"""Runs the command line as a user does, in a process of its own.

Importing the package and reading its own files is most of a small run, so that process is a fork of one that has
done that and nothing else.
The tests of the tutorial, the installation and isolation start the command from nothing.
"""

import json
import multiprocessing
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from parity.cli import main

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.cli_preload"])
UNWRAPPED = "1000"  # columns, so that a long path does not move the break in a line


@dataclass
class Run:
    status: int
    out: str
    err: str
    json: dict | None

    @property
    def by_kernel(self):
        return {result["kernel"]: result for result in self.json["results"]}


def _command(arguments, environment, out, err):
    os.environ.clear()
    os.environ.update(environment, COLUMNS=UNWRAPPED)
    for stream, path in ((sys.stdout, out), (sys.stderr, err)):
        with path.open("wb") as file:
            os.dup2(file.fileno(), stream.fileno())
    sys.argv = ["parity", *arguments]
    main()


def run_parity(*arguments, env=os.environ):
    with TemporaryDirectory() as folder:
        report, out, err = (Path(folder) / name for name in ("report.json", "out", "err"))
        words = [*map(str, arguments), "--json", str(report)]
        process = FORKS.Process(target=_command, args=(words, dict(env), out, err), daemon=True)
        process.start()
        process.join()
        assert "Traceback" not in err.read_text(), err.read_text()
        document = json.loads(report.read_text()) if report.exists() else None
        return Run(process.exitcode, out.read_text(), err.read_text(), document)
