"""`parity report`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from parity.report.outputs import join_documents


def report(
    files: Annotated[list[Path], Argument(help="What --json wrote for check, audit, replay, atlas or bench.")],
    html: Annotated[Path, Option(help="The page to write.")],
) -> None:
    """Join the JSON of several commands into one HTML page."""
    join_documents(files, html)
