"""The command line. It holds no logic."""

import os
import sys
import traceback
from collections.abc import Iterable
from importlib import import_module
from typing import TYPE_CHECKING

from parity.errors import ParityError
from parity.native.children import Ended, raise_on_endings
from parity.native.startup import quick_imports
from parity.reference.pin import PINNED_COMMIT, short_commit
from parity.version import __version__

if TYPE_CHECKING:
    from typer import Typer

# Each is a function in the module of its name.
COMMANDS = (
    "check",
    "init",
    "dump",
    "atlas",
    "trace",
    "audit",
    "verify",
    "replay",
    "diff",
    "compare",
    "bench",
    "report",
)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"parity {__version__} (llama.cpp {short_commit(PINNED_COMMIT)})")
        sys.exit(0)


def _app(commands: Iterable[str]) -> "Typer":
    from typer import Option, Typer

    app = Typer(
        help="Are a kernel's output bits llama.cpp's, and if not, why?",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    version = Option(False, "--version", callback=_print_version, is_eager=True, help="Print the version and the pin.")

    @app.callback()
    def options(version: bool = version) -> None:
        pass

    for name in commands:
        app.command()(getattr(import_module(f"{__name__}.{name}"), name))
    return app


def __getattr__(name: str) -> "Typer":
    """`app` has every command. A run imports only the one that it names."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _app(COMMANDS)


def main() -> None:
    raise_on_endings()
    try:
        _run()
    except Ended as ended:
        sys.exit(ended.status)


def _run() -> None:
    with quick_imports():
        from parity.native.targets import Unavailable
        from parity.report.wording import printable

        app = _app([name for name in sys.argv[1:2] if name in COMMANDS] or COMMANDS)
    try:
        app(prog_name="parity")
    except (ParityError, Unavailable, OSError) as error:
        print(f"parity: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    except MemoryError as error:
        print(f"parity: out of memory. {error}".strip(), file=sys.stderr)
        sys.exit(2)
    except Exception:
        from parity.diagnose.explain import RAISE_OUR_FAULTS

        if os.environ.get(RAISE_OUR_FAULTS):
            raise
        # Python would exit 1, which a script takes for a fault in what was checked.
        traceback.print_exc()
        print("parity: this is an error in parity itself, so there is no verdict. Please report it.", file=sys.stderr)
        sys.exit(2)
