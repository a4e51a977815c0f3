"""What the process that `cli.py` forks does once for all its children."""

from contextlib import redirect_stdout

from parity import cli
from parity.native.startup import quick_imports

with quick_imports(), redirect_stdout(None):
    cli.app(["check", "--timeout", "5", "--help"], standalone_mode=False)  # typer imports more when it parses

    from parity.reference.oracle import embedded_dump
    from parity.subjects.manifest import our_manifest

    # Most commands read these two, which takes as long as a small check.
    embedded_dump()
    our_manifest()
