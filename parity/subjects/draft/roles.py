"""Gives each parameter of a prototype a role: by its type, else by its name, else by its place, which is a guess."""

import re
from collections.abc import Collection, Iterable, Sequence

from parity.errors import ParityError
from parity.formats import FORMATS, Format
from parity.ops.base import Op
from parity.subjects.draft.names import Name, snake_case
from parity.subjects.draft.prototypes import CParameter, Prototype
from parity.subjects.signature import FLOAT_ROLES

# Whole names, without their underscores. A role's own name fits too, and so do an op's aliases for it.
POINTER_NAMES = {
    "scratch": r".*(scratch|workspace).*|work|ws|wdata|tmp|temp",
    "out": r"(out|dst|dest|res).*|o|s|sum|.*out",
    "x": r"(act|inp|src|vec).*|in|xq|qx|v|gate|table",
}
NUMBER_NAMES = {
    "k": r"(n|num)?(col|column|elem|element|value)s?|in(features|dim)|[dn]in|len|length|size|count|nperrow|ne00?"
    r"|dim|head(dim|size)",
    "blocks": r"nb|(n|num)?(blocks?|blks?)(count|perrow)?",
    "rows": r"(n|num)?rows?|out(features|dim)|[dn]out|nc",
    "tokens": r"(n|num)?(tokens?|batch)(size)?|seq(len)?",
    "heads": r"(n|num)?heads?",
    "ith": r"tid|thread(id|idx|index)?",
    "nth": r"(n|num)?threads",
    "row_begin": r"(row|n)?(begin|start|first)(row)?|r(ow)?0|ir0",
    "row_end": r"(row|n)?(end|stop)(row)?|r(ow)?1|ir1",
    "scratch_size": r"(scratch|workspace|work|w)(size|bytes)",
}
# ggml's dots take strides and a row count, for a second row that they seldom have.
CONSTANTS = {"bs": "0", "bx": "0", "by": "0", "nrc": "1", "alpha": "1.0", "beta": "0.0"}
FILLERS = {"pointer": "null", "integer": "0", "float": "1.0"}  # by each kind of parameter that can have a role
STRIDE = re.compile(r"ld(\w+)|stride(\w+)|(\w+?)(?:row)?stride(?:bytes)?")


def pointed_format(parameter: CParameter, likely: Iterable[Format] = ()) -> Format | None:
    """What a pointer's type says that it points to. A struct of the right size is taken for a likely format."""
    target = parameter.type.target
    if target is None or target.kind in ("void", "pointer"):
        return None
    named = Name.of(target.name)
    if named.types and not named.bare[0]:
        return named.types[0]
    by_size = (fmt for fmt in likely if target.kind == "other" and fmt.block_bytes == target.size)
    return next(by_size, FORMATS["F32"] if (target.kind, target.size) == ("float", 4) else None)


class Assignment:
    def __init__(self, prototype: Prototype, op: type[Op], allowed: Collection[str]) -> None:
        self.parameters, self.op, self.allowed = prototype.parameters, op, allowed
        self.number_names = NUMBER_NAMES | {it.by_value: it.aliases for it in op.operands if it.by_value}
        self.number_names |= {name: setting.aliases for name, setting in op.settings.items()}
        self.patterns = {it.role: it.aliases for it in op.operands} | POINTER_NAMES | self.number_names
        self.names = [snake_case(it.name).replace("_", "") for it in self.parameters]
        self.roles: dict[int, str] = {}
        self.guessed: list[int] = []
        for parameter in self.parameters:
            target = parameter.type.target
            if parameter.type.kind not in FILLERS or (target and target.kind == "pointer"):
                raise ParityError(f"no role fits `{parameter}`")

    def open(self, kind: str) -> list[int]:
        """The places of the parameters of one kind that have no role yet."""
        return [at for at, it in enumerate(self.parameters) if it.type.kind == kind and at not in self.roles]

    def lacks(self, role: str) -> bool:
        return role in self.allowed and role not in self.roles.values()

    def is_const(self, at: int) -> bool:
        target = self.parameters[at].type.target
        return bool(target and target.const)

    def give(self, at: int, role: str, guessed: bool = False) -> None:
        self.roles[at] = role
        self.guessed += [at] * guessed

    def by_name(self, kind: str, roles: Iterable[str]) -> None:
        for role in roles:
            for at in self.open(kind):
                fits = re.fullmatch(f"{role.replace('_', '')}|{self.patterns.get(role) or role}", self.names[at])
                is_written = role in ("out", "scratch", "packed")
                if fits and self.lacks(role) and not (is_written and self.is_const(at)):
                    self.give(at, role)

    def by_place(self, places: Sequence[int], roles: Iterable[str]) -> None:
        """No guess where only one parameter is left for only one role."""
        wanted = list(filter(self.lacks, roles))
        for at, role in zip(places, wanted, strict=False):
            self.give(at, role, guessed=len(places) > 1 or len(wanted) > 1)

    def output(self, inputs: int) -> None:
        """The one pointer that is not const, or in code without const, the last."""
        pointers = self.open("pointer")
        if len(pointers) > inputs:
            self.by_place([at for at in pointers if not self.is_const(at)][::-1], ["out"])

    def numbers(self, sizes: Sequence[str], spare: str = "") -> None:
        """`spare` is a size that most such functions lack, so only a name like `m` is taken for it."""
        self.by_name("float", [role for role in self.number_names if role in FLOAT_ROLES])
        self.by_name("integer", [role for role in self.number_names if role not in FLOAT_ROLES])
        for at in self.open("integer") + self.open("float"):
            if self.names[at] in CONSTANTS:
                self.give(at, CONSTANTS[self.names[at]], guessed=self.names[at] in ("alpha", "beta"))
            elif found := STRIDE.fullmatch(self.names[at]):
                self._stride(at, found[found.lastindex or 0])
        wanted = [role for role in sizes if self.lacks(role) and (role != "k" or "blocks" not in self.roles.values())]
        places = self.open("integer")
        if sum(len(self.names[at]) <= 2 for at in places) < len(wanted):
            wanted = [role for role in wanted if role != spare]
        if sorted(self.names[at] for at in places) == ["m", "n"]:  # as in BLAS, wherever they stand
            places.sort(key=self.names.__getitem__)
        elif [self.names[at] for at in places] == ["n", "d"]:  # as in llama2.c
            places.reverse()
        for at, role in zip(places, wanted[-len(places) :], strict=False):
            self.give(at, role, guessed=(self.names[at], role, len(places)) != ("n", "k", 1))
        self.by_place(self.open("float"), [role for role in self.allowed if role in FLOAT_ROLES])

    def _stride(self, at: int, of: str) -> None:
        """BLAS's `ld` and a float array's stride count elements; any other is taken to count bytes."""
        for place, role in self.roles.items():
            if of in (self.names[place], role) and f"{role}_stride" in self.allowed:
                counts_elements = self.names[at].startswith("ld") or (
                    "bytes" not in self.names[at] and pointed_format(self.parameters[place]) is FORMATS["F32"]
                )
                suffixes = ("_bytes", "") if role == "out" else ("", "_blocks")
                return self.give(at, f"{role}_stride{suffixes[counts_elements]}", guessed=True)

    def finish(self) -> tuple[str, list[str]]:
        """The value of `args`, and what in it is guessed."""
        for kind, filler in FILLERS.items():
            for at in self.open(kind):
                self.give(at, filler, guessed=True)
        words = [
            self.roles[at] + ":f64" * (it.type.kind == "float" and it.type.size == 8)
            for at, it in enumerate(self.parameters)
        ]
        pairs = (f"{self.parameters[at].name or f'argument {at + 1}'} is {words[at]}" for at in sorted(self.guessed))
        return ", ".join(words), [", ".join(pairs)] if self.guessed else []


def paired_inputs(it: Assignment) -> list[CParameter]:
    """Settles the other pointers, which leaves the two that must be w and x."""
    it.by_name("pointer", ("scratch", *(operand.role for operand in it.op.operands if operand.optional), "out"))
    it.output(inputs=2)
    return [it.parameters[at] for at in it.open("pointer")[:2]]


def assign_pair(it: Assignment, sizes: Sequence[str], w: Format, x: Format) -> None:
    for at in it.open("pointer") if w is not x else ():
        role = {w: "w", x: "x", None: ""}.get(pointed_format(it.parameters[at], (w, x)), "")
        if it.lacks(role):
            it.give(at, role)
    it.by_name("pointer", ("w",))
    left = [it.names[at].removeprefix("v") for at in it.open("pointer")]
    if left[:2] != ["x", "y"]:  # in ggml, x is the weights and y the activations
        it.by_name("pointer", ("x",))
    is_blas = "tokens" in sizes and left[:1] != ["x"]
    it.by_place(it.open("pointer")[: it.lacks("w") + it.lacks("x")], ("x", "w") if is_blas else ("w", "x"))
    for at in it.open("pointer"):
        role = "bias" if it.is_const(at) else "scratch"
        if it.lacks(role):
            it.give(at, role, guessed=True)
    it.numbers(("k",) if it.lacks("out") else sizes)


def assign_operands(it: Assignment, sizes: Sequence[str]) -> None:
    operands = [operand for operand in it.op.operands if operand.passed]
    it.by_name("pointer", ["scratch", *(operand.role for operand in operands if operand.null), "out"])
    # In code without const, a kernel that may work in place shows no output.
    if not it.op.without_out or any(map(it.is_const, it.open("pointer"))):
        it.output(inputs=1)
    it.by_name("pointer", [operand.role for operand in operands])
    it.numbers(sizes, spare="rows")
    wanted = [op.role for op in operands if it.lacks(op.role) and not op.null and op.by_value not in it.roles.values()]
    it.by_place(it.open("pointer"), wanted[: len(it.open("pointer"))])


def assign_helper(it: Assignment, sizes: Sequence[str]) -> None:
    """A size function, or one that packs weights."""
    it.by_name("pointer", ["packed"])
    it.by_place([at for at in it.open("pointer") if not it.is_const(at)][::-1], ["packed"])
    it.by_place(it.open("pointer"), ["w"])
    it.numbers(sizes)
