"""Finds a sound function that its manifest misdescribes, by calling it as other manifest lines would."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from parity.diagnose.best_line import Attempt, Search
from parity.diagnose.fit import Budget, Prober, hazardous_probe, odd_probe, plain_probe
from parity.diagnose.trials import Trials
from parity.errors import ParityError
from parity.ops.base import Diagnosis, Diagnostics, Inconclusive, require
from parity.subjects.invocation import NativeSubject
from parity.subjects.kernel import Kernel, roles_of
from parity.subjects.library import Library
from parity.subjects.manifest import check_roles
from parity.subjects.manifest_values import setting_value, toml_value
from parity.subjects.refusals import refusal
from parity.subjects.role_search import Choice, Options, cheapest, needs_of
from parity.subjects.signature import FLOAT_ROLES, POINTER_ROLES, Parameter, Struct
from parity.subjects.storage import spacings_of
from parity.words import listed

MAX_CHANGED_ARGUMENTS = 5
COST_OF_OTHER_TYPES = 2.5  # in changed arguments
MAX_RUNS, MAX_SECONDS, MAX_CRASHES = 200, 20, 8


@dataclass(frozen=True)
class _Change:
    """How a manifest line differs from the user's."""

    words: tuple[str, ...]  # of args
    types: str = ""


def _role_text(parameter: Parameter) -> str:
    """A parameter's role or value as `args` has it, without its width."""
    return " = ".join((str(parameter.value), *parameter.also))


def _parameter_text(parameter: Parameter, is_field: bool = False) -> str:
    """A parameter as a manifest's `args` spells it."""
    if isinstance(struct := parameter.value, Struct):
        fields = "{" + ", ".join(_parameter_text(field, is_field=True) for field in struct.fields) + "}"
        return fields if struct.is_member else f"&{fields}"
    is_usual = parameter.width == "f32" or (parameter.width == "i64" and (not is_field or struct in POINTER_ROLES))
    return _role_text(parameter) if is_usual else f"{_role_text(parameter)}:{parameter.width}"


def _with_roles(parameter: Parameter, words: Iterator[str]) -> Parameter:
    """The parameter with the next of `words` as its role, or one for each field of a struct."""
    if isinstance(struct := parameter.value, Struct):
        return replace(
            parameter, value=replace(struct, fields=tuple(_with_roles(field, words) for field in struct.fields))
        )
    word = next(words)
    return parameter if word == _role_text(parameter) else replace(parameter, value=word)


def _other_units(kernel: Kernel, role: str) -> list[str]:
    """The roles that give the same length or stride in another unit, such as `blocks` for `k`."""
    if (own := kernel.buffers.spacings.get(role)) and own.unit != "capacity":
        alike = (
            name
            for name, spacing in spacings_of(type(kernel.op)).items()
            if spacing[:2] == own[:2] and spacing.unit != "capacity"
        )
        return [name for name in alike if name != role]
    return {"k": ["blocks"], "blocks": ["k"]}.get(role, [])


def _choices(kernel: Kernel, parameter: Parameter) -> Iterator[Choice]:
    """The roles that a parameter may really have, each with its cost.

    A role is never replaced by a constant, since the kernel's bug may lie in just that part."""
    own, op, joined = (
        _role_text(parameter),
        kernel.op,
        {role for shared in kernel.buffers.shared_spacings for role in shared},
    )
    yield Choice(own, 0, repeats=sum(leaf.value == parameter.value for leaf in kernel.call.leaves) > 1)
    if own in POINTER_ROLES:
        # Two inputs of one shape that change places make another valid case, which is the op's own experiment.
        shapes = {operand.role: (operand.axes, op.format_of(operand, kernel.x)) for operand in op.operands}
        others = [
            role for role in sorted(kernel.roles & POINTER_ROLES) if shapes.get(role, role) != shapes.get(own, own)
        ]
    elif own in kernel.roles:
        kind = FLOAT_ROLES if own in FLOAT_ROLES else kernel.roles - FLOAT_ROLES - POINTER_ROLES - joined
        others = [*sorted(kernel.roles & kind - {own}), *_other_units(kernel, own)]
    else:
        others = [axis for axis in (*op.axes, *op.sizes, "k") if isinstance(parameter.value, int)]
    yield from (Choice(role, 1, repeats=own not in kernel.roles) for role in others)


def _forgotten(kernel: Kernel) -> Iterator[Choice]:
    """The roles that a last argument may have, if the manifest leaves one out."""
    buffers = [operand.role for operand in kernel.op.operands if operand.neutral is not None]
    strides = [
        role for role in roles_of(type(kernel.op)) if "_stride" in role and role.partition("_stride")[0] in kernel.roles
    ]
    lacking = [stride for stride in strides if not kernel.buffers.has_stride(stride.partition("_stride")[0])]
    yield from (Choice(role, 2) for role in (*lacking, *kernel.op.axes, *buffers) if role not in kernel.roles)


def _with_args(kernel: Kernel, words: Sequence[str]) -> Kernel | None:
    """The kernel with `words` as its args. None if that loses a role, or is no valid line."""
    rest = iter(words)
    parameters = [_with_roles(parameter, rest) for parameter in kernel.call.parameters]
    parameters += [Parameter(word, "q") for word in rest]
    other = replace(kernel, call=replace(kernel.call, parameters=tuple(parameters)))
    if not all({role, *_other_units(kernel, role)} & other.roles for role in kernel.roles):
        return None
    try:
        check_roles(other)
    except ParityError:
        return None
    return other


def _other_lines(kernel: Kernel) -> Iterator[tuple[_Change, Kernel]]:
    """Lines with other args or types than the kernel's, the least changed first."""
    own = tuple(map(_role_text, kernel.call.leaves))
    choices = tuple(tuple(_choices(kernel, leaf)) for leaf in kernel.call.leaves)
    needs = tuple(need for need in needs_of(type(kernel.op)) if need & kernel.roles)
    options = [
        Options(("", kernel), 0, per_argument, needs)
        for per_argument in (choices, (*choices, tuple(_forgotten(kernel))))
    ]
    unchanged = tuple(offered[:1] for offered in choices)
    for types, op, x in Diagnostics.of(kernel.op).other_types(kernel.x):
        options.append(Options((types, replace(kernel, op=op, x=x)), COST_OF_OTHER_TYPES, unchanged))
    for cost, (types, typed), chosen in cheapest(options):
        if cost > MAX_CHANGED_ARGUMENTS:
            return
        words = tuple(choice.word for choice in chosen)
        if (types or words != own) and (other := _with_args(typed, words)):
            yield _Change(words, types), other


def _change_text(listed_words: Sequence[str], meant: Sequence[str]) -> str:
    """Says how the args that are `meant` differ from those that the manifest lists."""
    changes = [(was, now) for was, now in zip(listed_words, meant, strict=False) if was != now]
    swaps = [f"{first} and {second}" for first, second in dict.fromkeys(map(tuple, map(sorted, changes)))]
    parts = [f"args ends with {word}" for word in meant[len(listed_words) :]]
    if changes and all(change[::-1] in changes for change in changes):
        parts.append(", and so do ".join([f"{swaps[0]} change places in args", *swaps[1:]]))
    elif changes:
        parts.append("it is given " + listed(f"{now} where args has {was}" for was, now in changes))
    return ", and ".join(parts)


def _diagnosis(kernel: Kernel, found: Attempt[_Change]) -> Diagnosis:
    if found.line.types:
        return Diagnosis("types", f"is right with {found.line.types} in the manifest")
    line = [f'args = "{", ".join(map(_parameter_text, found.kernel.call.parameters))}"']
    for name, value in found.kernel.built_in:
        setting = kernel.op.settings[name]
        if value != dict(kernel.built_in).get(name, setting.default):
            line.append(f"{name} = {toml_value(setting_value(setting, value))}")
    change = _change_text([_role_text(leaf) for leaf in kernel.call.leaves], found.line.words)
    return Diagnosis(
        "arguments", f"is right when {change}", f"check this line's args: it passes with {', '.join(line)}"
    )


def misdescribed(trials: Trials) -> Diagnosis | None:
    """Finds another manifest line under which the function is right.

    It does so only where the user's line is far off on the easiest case, and the other is right on hard ones too. A
    fault that only some values or sizes meet may go away under another line, which would be a false cause."""
    kernel, subject = trials.kernel, trials.subject
    require(len(trials.tally.passed) < trials.tally.cases / 2)
    if not (isinstance(subject, NativeSubject) and (probe := plain_probe(kernel)) and probe.suits(kernel)):
        raise Inconclusive
    outcome = trials.run(probe.case)
    if outcome.output is not None and not outcome.fault and probe.fit(outcome.output, None).is_near:
        return None
    with closing(Library(subject.library.build, subject.library.init, timeout=1)) as library:
        prober = Prober(library)
        found = Search(prober, Budget(MAX_RUNS, MAX_SECONDS, MAX_CRASHES, hangs=1)).best(_other_lines(kernel))
        if not (found and found.passes):
            return None
        # Where its own args do with another built-in setting, that is the cause, and the op's experiments name it.
        as_listed = replace(kernel, built_in=found.kernel.built_in)
        if as_listed != kernel and (fit := prober.fit(as_listed, plain_probe(as_listed))) and fit.passes:
            return None
        hard = (prober.fit(found.kernel, *make(found.kernel)) for make in (odd_probe, hazardous_probe))
        if not all(fit.passes for fit in hard if fit):
            return None
    # This run goes through `trials`, whose log decides whether another build shares the diagnosis.
    is_other_case = found.line.types or refusal(found.kernel, trials.case)
    case = (plain_probe(found.kernel) or probe).case if is_other_case else trials.case
    outcome = trials.run(case, described=found.kernel)
    if outcome.output is None or outcome.fault or trials.judge(case, outcome.output, found.kernel).bad is not None:
        return None
    return _diagnosis(kernel, found)
