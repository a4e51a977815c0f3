"""Each command's usage and options, from the definitions that `--help` shows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_type_hints

from typer.main import get_command

from parity import cli
from parity.report.markdown import table

PLACEHOLDERS = {Path: "PATH", int: "N", float: "N"}


class Command(NamedTuple):
    name: str
    summary: str
    usage: str
    options: str  # a Markdown table


def _is_argument(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "argument")


def _placeholder(annotation: Any) -> str:
    """The word for an option's value. It looks inside types such as `list[Path] | None`."""
    if inner := get_args(annotation):
        return _placeholder(inner[0])
    return PLACEHOLDERS.get(annotation, "TEXT")


def _spelling(command: Any, parameter: Any) -> str:
    """How a user types it, such as `--seed N`."""
    if _is_argument(parameter):
        return str(parameter.metavar or parameter.name.upper()) + ("..." if parameter.nargs == -1 else "")
    if parameter.is_flag:
        return ", ".join(parameter.opts)
    annotation = get_type_hints(command.callback)[parameter.name]
    return f"{', '.join(sorted(parameter.opts, key=len))} {_placeholder(annotation)}"


def _meaning(parameter: Any) -> str:
    has_default = parameter.default not in (None, "") and not isinstance(parameter.default, bool)
    return str(parameter.help) + (f" Default: `{parameter.default}`." if has_default else "")


def _usage(name: str, command: Any) -> str:
    words = ["parity", name]
    for parameter in command.params:
        if parameter.required:
            words.append(_spelling(command, parameter).split(", ")[-1])
        elif _is_argument(parameter):
            words.append(f"[{_spelling(command, parameter)}]")
    return " ".join([*words, "[OPTIONS]"])


def commands() -> Iterator[Command]:
    group: Any = get_command(cli.app)
    for name, command in group.commands.items():
        rows = [(f"`{_spelling(command, parameter)}`", _meaning(parameter)) for parameter in command.params]
        yield Command(name, command.help, _usage(name, command), table(("Argument", "Meaning"), rows))
