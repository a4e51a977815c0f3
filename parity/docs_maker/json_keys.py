"""The keys of the JSON reports, from the dataclasses that they are written from.

A key's meaning is its entry in meanings.toml, or else the comment beside its field.
"""

import inspect
import re
import tomllib
from dataclasses import fields, is_dataclass
from pathlib import Path
from pkgutil import resolve_name
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from parity.report.markdown import table

PLAIN_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", NoneType: "null", Any: "any value"}
COMMENTED_FIELD = re.compile(r"^    (\w+): (.*?)  # (.*)$", re.MULTILINE)
LOWER_CASE_NAMES = ("ggml", "llama.cpp", "parity")


def _comments(cls: type) -> dict[str, str]:
    comments = {}
    for name, annotation, comment in COMMENTED_FIELD.findall(inspect.getsource(cls)):
        if "| None" in annotation:
            comment = re.sub(r"\bnone\b", "null", comment, flags=re.IGNORECASE)
        comments[name] = comment if comment.startswith(LOWER_CASE_NAMES) else comment[0].upper() + comment[1:]
    return comments


class JsonKeys:
    """Describes each kind of object once, under the first command that has it."""

    def __init__(self) -> None:
        self._meanings = tomllib.loads(Path(__file__).with_name("meanings.toml").read_text(encoding="utf-8"))
        self._titles: dict[type, str] = {}
        self._waiting: list[type] = []

    def __call__(self, name: str) -> str:
        """The table of the dataclass `module:Class`, followed by those of the objects in it that are new."""
        blocks = [self._table(resolve_name(name))]
        while self._waiting:
            cls = self._waiting.pop(0)
            blocks.append(f"### {self._titles[cls]}")
            if not str(cls.__doc__).startswith(f"{cls.__name__}("):  # which a dataclass gives itself
                blocks.append(inspect.cleandoc(str(cls.__doc__)))
            blocks.append(self._table(cls))
        return "\n\n".join(blocks)

    def _table(self, cls: Any) -> str:
        """It leaves out inherited fields."""
        own, types = inspect.get_annotations(cls), get_type_hints(cls)
        meanings = _comments(cls) | self._meanings.get(f"{cls.__module__}:{cls.__name__}", {})
        if stale := meanings.keys() - own.keys():
            raise ValueError(f"{cls.__name__} has no {', '.join(stale)}. Update parity/docs_maker/meanings.toml.")
        names = [field.name for field in fields(cls) if field.name in own]
        rows = [(f"`{name}`", self._type(types[name]), meanings.get(name, "")) for name in names]
        return table(("Key", "Type", "Meaning"), rows)

    def _type(self, annotation: Any) -> str:
        origin, arguments = get_origin(annotation), get_args(annotation)
        if origin is Literal:
            return " or ".join(f'`"{word}"`' for word in arguments)
        if origin in (Union, UnionType):
            return " or ".join(map(self._type, arguments))
        if origin in (tuple, list):
            return f"array of {self._type(arguments[0])}"
        if origin is dict:
            return f"map to {self._type(arguments[1])}"
        if isinstance(annotation, type) and is_dataclass(annotation):
            title = self._title(annotation)
            return f"[{title}](#{title.lower().replace(' ', '-')})"
        return PLAIN_TYPES[annotation]

    def _title(self, cls: type) -> str:
        if cls not in self._titles:
            is_taken = cls.__name__ in self._titles.values()
            self._titles[cls] = f"{cls.__name__} of {cls.__module__.split('.')[-2]}" if is_taken else cls.__name__
            self._waiting.append(cls)
        return self._titles[cls]
