"""The values in a manifest line: which settings a line leaves open, and how a value is written in TOML."""

import re
from typing import Any

from parity.errors import ParityError
from parity.ops.base import Number, Setting
from parity.subjects.kernel import Kernel


def open_settings(kernel: Kernel) -> list[str]:
    """The settings that the kernel must have built in, that its line does not state, and on which kernels differ."""
    known = kernel.told | dict(kernel.built_in).keys()
    return [
        name
        for name, setting in kernel.op.settings.items()
        if name not in known
        and len(setting.usual) > 1
        and (not setting.only_with or any(role in kernel.roles for role in setting.only_with))
    ]


def setting_value(setting: Setting, value: Number) -> Number | str:
    """A setting's value as a manifest states it: a flag, a word or a number."""
    if setting.is_flag:
        return bool(value)
    return next((word for word, number in setting.names.items() if number == value), value)


def escaped(text: str) -> str:
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)


def toml_string(text: str) -> str:
    if re.search("[\ud800-\udfff]", text):
        raise ParityError(f"A manifest is UTF-8, which {text!r} is not. Rename it.")
    return '"' + escaped(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def toml_key(text: str) -> str:
    return text if re.fullmatch(r"[A-Za-z0-9_-]+", text) else toml_string(text)


def toml_value(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{toml_key(key)} = {toml_value(entry)}' for key, entry in value.items())} }}"
    return toml_string(value) if isinstance(value, str) else str(value).lower()
