"""The roles that each parameter of a prototype may have, and what its type, its name and its place say for each."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from parity.formats import F32
from parity.init.names import Name, snake_case
from parity.init.op_names import COMMON_PARAMETERS, Spelling, names_of
from parity.init.pointers import is_const, pointed_format
from parity.init.prototypes import Prototype
from parity.init.typings import Typing
from parity.ops.base import CSignature, Op, Operand
from parity.subjects.kernel import SPLIT_ROLES, roles_of
from parity.subjects.role_search import AGAINST, HINTED, NAMED, OPEN, UNLIKELY, Choice

SOME_SIZE = re.compile(r"[a-z]?|size|count|width|height")
# ggml's dots take strides and a row count, for a second row that they seldom have. An index is tested against the
# size of its table, and no more is done with that.
CONSTANTS = {"b[sxy]": "0", "nrc|(n|num)?threads": "1", "n?vocab(size)?": "0x7fffffff"}
BLAS_FACTORS = {"alpha": "1.0", "beta": "0.0"}
SWITCH = re.compile(r"(is|use|has|add|do|with|apply)[a-z]+|.*(flags?|trans|accum|off|start|begin|mode|layer|causal).*")
PADDED = re.compile(r".*(aligned|padded|capacity|max|context|nctx).*|[a-z]p")
SOME_PART = re.compile(r".{0,2}|.*(thread|task|part|worker|job|chunk|rank|begin|start|first|end|stop|last|from).*")
STRIDE = re.compile(r"ld(\w+)|stride(\w+?)(?:bytes)?|(\w+?)(?:row)?(?:stride|pitch)(?:bytes)?")
KINDS = ("pointer", "integer", "float")
EVERY_BUFFER = "*"
OUT_OF_ORDER = 0.05  # for each place that an argument lies from its usual one


def _is_stride(name: str) -> bool:
    return name.startswith("ld") or "stride" in name or "pitch" in name


def _literal(word: str, cost: float = UNLIKELY) -> Choice:
    return Choice(word, cost, is_leap=cost > HINTED, repeats=True)


def _names(prototype: Prototype, op: Op) -> list[str]:
    """Letters become roles where a convention settles them."""
    names = [snake_case(parameter.name).replace("_", "") for parameter in prototype.parameters]
    meant: dict[str, str] = {}
    c_signature = CSignature.of(op)
    if c_signature.x_formats and "a" in names and (Name.of(prototype.name).has("nt") or "packed" in names):
        meant = {"a": "x", "b": "w", "m": "tokens", "n": "rows", "lda": "ldx", "ldb": "ldw"}
        meant |= {"astride": "xstride", "bstride": "wstride"}
    inputs = {
        name.removeprefix("v")
        for name, parameter in zip(names, prototype.parameters, strict=True)
        if is_const(parameter)
    }
    if c_signature.x_formats and {"x", "y"} <= inputs:  # in ggml, x is the weights and y the activations
        meant = {"x": "w", "vx": "w", "y": "x", "vy": "x"}
    return [meant.get(name, name) for name in names]


class Chooser:
    """`roles` stands in for the op's, for a function that serves a kernel."""

    def __init__(self, prototype: Prototype, typing: Typing, spelling: Spelling, roles: Collection[str] = ()) -> None:
        self.parameters, self.typing, self.spelling = prototype.parameters, typing, spelling
        self.op = op = typing.op
        self.names, self.roles = _names(prototype, op), tuple(dict.fromkeys(roles or roles_of(type(op))))
        self.inputs = {
            operand.role: operand for operand in op.operands if operand.passed and operand.role in self.roles
        }
        self.outputs = {operand.role: operand for operand in op.results() if operand.role in self.roles}
        self.workspaces = [role for role in ("scratch", "packed") if role in self.roles]
        self.sizes = [role for role in (*op.axes, *op.sizes, "k") if role in self.roles]
        self.floats = [name for name, setting in op.settings.items() if isinstance(setting.default, float)]

    @cached_property
    def patterns(self) -> dict[str, str]:
        """For each role, the pattern of the parameter names that suggest it."""
        aliases, common = names_of(self.op).parameters, dict(COMMON_PARAMETERS)
        if "tokens" not in self.sizes:
            common["rows"] += "|" + common["tokens"]

        def pattern(role: str) -> str:
            own = role.replace("_", "")
            own = f"(n|num)?{own}?" if role in self.sizes and own.endswith("s") else own
            return "|".join(filter(None, (own, common.get(role), aliases.get(role))))

        return {role: pattern(role) for role in self.roles}

    def _named(self, at: int, roles: Collection[str]) -> list[str]:
        exactly = [role for role in roles if role.replace("_", "") == self.names[at]]
        fitting = [role for role in roles if re.fullmatch(self.patterns[role], self.names[at])]
        return exactly if exactly and exactly != ["k"] else fitting  # a top-k's `k` is not ours

    def _misplaced(self, at: int, role: str, usual: Sequence[str]) -> float:
        """Counted from the end, where k stands however many sizes there are."""
        later = sum(other.type.kind == self.parameters[at].type.kind for other in self.parameters[at + 1 :])
        return OUT_OF_ORDER * (abs(usual[::-1].index(role) - later) if role in usual else len(usual))

    def _overwritten(self) -> set[str | None]:
        return {operand.overwrites for operand in self.op.pieces} | {
            "x" if CSignature.of(self.op).without_out == "overwrites x" else None
        }

    def _fitting_buffers(self, at: int) -> list[str]:
        parameter = self.parameters[at]
        buffers = self.inputs if is_const(parameter) else self.inputs | self.outputs
        fitting = [role for role, buffer in buffers.items() if self.typing.held_as(parameter, buffer)]
        return fitting + (self.workspaces if not is_const(parameter) else [])

    def _is_exchange(self, at: int, operand: Operand, named: Collection[str]) -> bool:
        """Of two inputs that look alike and are both named. A kernel that confuses those has a bug."""
        twins = (role for role in named if role in self.inputs and self.inputs[role].axes == operand.axes)
        others = (self._named(place, self.inputs) for place in range(len(self.names)) if place != at)
        return len(self.names[at]) > 1 and any(twins) and [operand.role] in others

    def _pointer(self, at: int) -> Iterator[Choice]:
        parameter, fitting = self.parameters[at], self._fitting_buffers(at)
        # Where inputs are declared const, a pointer that is not is written to.
        is_written = not is_const(parameter) and any(map(is_const, self.parameters))
        unlikely = set(self.inputs) - self._overwritten() if is_written else set()
        named = self._named(at, [role for role in fitting if role not in unlikely])
        usual = list(
            dict.fromkeys(word for word in (*self.spelling.args.split(", "), *self.inputs) if word in self.inputs)
        )
        earlier = sum(
            other.type.kind == "pointer" and is_const(other) == is_const(parameter) for other in self.parameters[:at]
        )
        for role in named if named == ["scratch"] else fitting:
            operand = self.inputs.get(role)
            misplaced = OUT_OF_ORDER * abs(usual.index(role) - earlier) if operand else 0
            if role in named:
                yield Choice(role, NAMED + misplaced)
            elif not (operand and self._is_exchange(at, operand, named)):
                is_extra = role == "scratch" or bool(operand and operand.optional)
                is_against = bool(named) or (role in unlikely and not self._named(at, [role]))
                cost = AGAINST if is_against else OPEN + is_extra + (role in unlikely)
                # Floats are seldom passed as void*.
                is_f32 = operand and self.typing.held_as(parameter, operand) is F32
                cost += bool(is_f32 and parameter.name and not pointed_format(parameter))
                yield Choice(role, cost + misplaced, is_leap=is_extra)
        needed = [*self.outputs, *(role for role, operand in self.inputs.items() if not operand.optional)]
        if not named and not self._named(at, needed):
            yield _literal("null", UNLIKELY + 1)

    def _own_strides(self, at: int) -> Iterator[Choice]:
        """Between the rows of one buffer."""
        name, found = self.names[at], STRIDE.fullmatch(self.names[at])
        of = found[found.lastindex or 0] if found else None
        for place, pointer in enumerate(self.parameters):
            for role in self._fitting_buffers(place) if pointer.type.kind == "pointer" else ():
                if f"{role}_stride" not in self.roles:
                    continue
                is_own = bool(of and (of == self.names[place] or re.fullmatch(self.patterns[role], of)))
                # The stride of an array of numbers counts those, and that of bytes counts bytes. BLAS's `ld` never
                # does, but among blocks it may count elements.
                has_numbers = bool(
                    pointer.type.target and pointer.type.target.kind in KINDS[1:] and pointer.type.target.size > 1
                )
                counts_blocks = "bytes" not in name and (name.startswith("ld") or has_numbers)
                is_clear = is_own and (has_numbers or not name.startswith("ld"))
                cost, axes = NAMED if is_own else OPEN + 1, (self.inputs | self.outputs)[role].axes
                units = ("_bytes", "") if role == "out" else ("", "_blocks")
                for in_blocks, unit in enumerate(units):
                    more = OPEN * (in_blocks != counts_blocks)
                    yield Choice(
                        f"{role}_stride{unit}", cost + more, not is_clear or len(axes) > 2, beside=(place, role)
                    )
                for axis in axes[: -2 if has_numbers else -1] if is_own or self.names[place] in name else ():
                    yield Choice(f"{role}.{axis}_stride_elements", OPEN + 0.5, True, beside=(place, role))

    def _shared_spacings(self, at: int) -> Iterator[Choice]:
        """One for all the buffers that have the axis."""
        name, buffers = self.names[at], (*self.inputs.values(), *self.outputs.values())
        kind = ("stride_bytes" if "bytes" in name else "stride_elements") if _is_stride(name) else "capacity"
        outer = dict.fromkeys(
            axis for buffer in buffers if not buffer.optional for axis in buffer.axes[:-1] if axis in self.sizes
        )
        for axis in outer if len(outer) > 1 or kind != "capacity" else ():
            is_named = axis.removesuffix("s").replace("_", "") in name
            yield Choice(f"{EVERY_BUFFER}.{axis}_{kind}", OPEN + (not is_named) / 4, is_leap=True)

    def _integer(self, at: int) -> Iterator[Choice]:
        name, others = self.names[at], {*self.inputs, *self.outputs, *self.workspaces, *self.floats}
        roles = [role for role in self.roles if role not in others and "_stride" not in role]
        named, is_size = self._named(at, roles), bool(SOME_SIZE.fullmatch(name))
        constant = next((word for pattern, word in CONSTANTS.items() if re.fullmatch(pattern, name)), None)
        c_signature = CSignature.of(self.op)
        if name.endswith("type") and not named:  # by ggml's numbers, perhaps
            is_second = name == (c_signature.second_key or "").replace("_", "")
            yield _literal(str(((is_second and self.op.second_format) or self.op.format).id), OPEN)
            return
        is_spacing = not named and (_is_stride(name) or bool(PADDED.fullmatch(name)))
        is_switch = not named and bool(SWITCH.fullmatch(name) or "bool" in self.parameters[at].type.name.lower())
        by_value, may_be_part = {operand.by_value for operand in self.op.operands}, SOME_PART.fullmatch(name)
        for role in roles:
            misplaced = self._misplaced(at, role, self.spelling.sizes)
            if role in named:
                yield Choice(role, NAMED)
            elif role in self.sizes and is_size and not named:
                yield Choice(role, HINTED + OPEN * (role not in (*self.spelling.sizes, *self.op.sizes)) + misplaced)
            elif role in self.sizes and is_spacing:  # lines that lie back to back are padded to their own length
                cost = UNLIKELY + 1 if _is_stride(name) else OPEN + (role != "k")
                yield Choice(role, cost + misplaced, is_leap=True, repeats=True)
            elif role in (*self.sizes, "blocks") and not is_switch:
                cost = AGAINST if named else OPEN + OPEN * (role == "blocks")
                yield Choice(role, cost + misplaced, is_leap=not (is_size or named))
            elif not (named or is_spacing or role == "scratch_size") and (may_be_part or role not in SPLIT_ROLES):
                is_likely = role in by_value or role in c_signature.forms
                yield Choice(role, OPEN + 1 if is_likely else UNLIKELY, is_leap=True)
        yield from self._own_strides(at) if is_spacing and _is_stride(name) else ()
        yield from self._shared_spacings(at) if is_spacing else ()
        if constant:
            yield _literal(constant, HINTED if named else NAMED)
        elif is_switch:
            yield from (_literal("0", OPEN + 0.5), _literal("1"))
        elif set(named) <= set(self.sizes) and not is_spacing:  # such as the batch, where rows are batch * length
            yield replace(_literal("1", AGAINST if named else UNLIKELY - (name == "b")), is_held_size=True)

    def _float(self, at: int) -> Iterator[Choice]:
        floats = [role for role in self.floats if role in self.roles]
        named = self._named(at, floats)
        yield from (Choice(role, NAMED) for role in named)
        if not named:
            yield from (Choice(role, OPEN + self._misplaced(at, role, floats), is_leap=True) for role in floats)
            yield from (
                _literal(word, UNLIKELY - (BLAS_FACTORS.get(self.names[at]) == word)) for word in ("1.0", "0.0")
            )

    def choices(self) -> tuple[tuple[Choice, ...], ...]:
        by_kind = {"pointer": self._pointer, "integer": self._integer, "float": self._float}
        return tuple(tuple(by_kind[parameter.type.kind](at)) for at, parameter in enumerate(self.parameters))
