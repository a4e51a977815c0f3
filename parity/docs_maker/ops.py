"""The tables of the ops: what a C kernel of each is passed, and which ops of ggml have a formula."""

from parity.formats import F32
from parity.nodes import NODE_OPS
from parity.nodes.op import UNUSED
from parity.ops import OPS
from parity.ops.base import CSignature, InLlama, Op, Operand, Setting
from parity.report.markdown import table


def _buffer(operand: Operand) -> str:
    text = f"`{operand.role}[{', '.join(operand.axes)}]`"
    if operand.optional:
        text = f"*{text}*"
    return f"{text} {operand.format}" if operand.format not in (F32, None) else text


def _setting(name: str, setting: Setting) -> str:
    if setting.names:
        words = sorted(setting.names, key=lambda word: setting.names[word] != setting.default)
        return f"`{name}` " + " or ".join(f"{word} ({setting.names[word]})" for word in words)
    return f"`{name}` " + (str(bool(setting.default)).lower() if setting.is_flag else f"{setting.default:g}")


def _other_forms(op: type[Op]) -> list[str]:
    return [*CSignature.of(op).forms, *(operand.by_value for operand in op.operands if operand.by_value)]


class SectionRows:
    """Makes the table rows of the manifest's sections, and keeps count so that the page can leave none out."""

    def __init__(self) -> None:
        self._missing = dict(OPS)

    @property
    def header(self) -> str:
        return table(("Section", "Computes", "Buffers", "Settings and defaults", "Other roles"), ())

    def row(self, name: str, computes: str) -> str:
        op = self._missing.pop(name)
        forms = _other_forms(op)
        inputs = (operand for operand in op.operands if operand.passed and operand.role not in forms)
        buffers = ", ".join(map(_buffer, (*inputs, *op.results())))
        settings = ", ".join(_setting(*item) for item in op.settings.items())
        return f"| `{name}` | {computes} | {buffers} | {settings} | {', '.join(f'`{role}`' for role in forms)} |"

    def require_all(self) -> str:
        if self._missing:
            raise ValueError(f"Give {', '.join(self._missing)} a row in parity/docs_maker/templates/ops.md.j2.")
        return ""


def node_table() -> str:
    rows = []
    for name, node in sorted(NODE_OPS.items()):
        parameters = ", ".join(f"`{parameter}`" for parameter in node.params if parameter != UNUSED)
        sections = ", ".join(f"`{section}`" for section, op in OPS.items() if name in InLlama.of(op).nodes)
        rows.append((name, parameters, "exact" if node.moves_data else "within the bound", sections))
    heading = f"parity has a definition for each of these {len(rows)} ops."
    return f"{heading}\n\n{table(('Op', 'Parameters', 'Must be', 'Manifest sections'), rows)}"
