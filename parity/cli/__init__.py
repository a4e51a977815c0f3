"""The command line. It holds no logic."""

import sys

from typer import Typer

from parity.cli.atlas import atlas
from parity.cli.bench import bench
from parity.cli.check import check
from parity.cli.diff import diff
from parity.cli.dump import dump
from parity.cli.init import init
from parity.cli.replay import replay
from parity.cli.report import report
from parity.cli.trace import trace
from parity.errors import ParityError
from parity.native.targets import Unavailable
from parity.report.wording import printable

app = Typer(
    help="Are a kernel's output bits llama.cpp's, and if not, why?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(check)
app.command()(init)
app.command()(dump)
app.command()(atlas)
app.command()(trace)
app.command()(replay)
app.command()(diff)
app.command()(bench)
app.command()(report)


def main() -> None:
    try:
        app(prog_name="parity")
    except (ParityError, Unavailable, OSError) as error:
        print(f"parity: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
