"""A manifest that misdescribes a sound function. The search calls it as other lines would."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import takewhile

from parity.diagnose.best_line import Attempt, Search
from parity.diagnose.fit import Budget, Prober, hazardous_probe, odd_probe, plain_probe
from parity.diagnose.trials import Trials
from parity.errors import ParityError
from parity.ops.base import Diagnosis, Inconclusive, require
from parity.subjects.invocation import NativeSubject
from parity.subjects.kernel import Kernel, roles_of
from parity.subjects.library import Library
from parity.subjects.manifest import check_roles
from parity.subjects.manifest_values import setting_value, toml_value
from parity.subjects.role_search import Choice, Options, cheapest, needs_of
from parity.subjects.signature import FLOAT_ROLES, POINTER_ROLES, Parameter, Struct
from parity.subjects.storage import spacings_of
from parity.words import listed

MOST_CHANGED = 5  # arguments
OTHER_TYPES = 2.5  # costs as much as so many
MOST_RUNS, MOST_SECONDS, MOST_CRASHES = 200, 20, 8


@dataclass(frozen=True)
class _Change:
    words: tuple[str, ...]  # of args
    types: str = ""


def _word(parameter: Parameter) -> str:
    return " = ".join((str(parameter.value), *parameter.also))


def _text(parameter: Parameter, is_field: bool = False) -> str:
    if isinstance(struct := parameter.value, Struct):
        return "&" * (not struct.is_member) + "{" + ", ".join(_text(it, is_field=True) for it in struct.fields) + "}"
    is_usual = parameter.width == "f32" or (parameter.width == "i64" and (not is_field or struct in POINTER_ROLES))
    return _word(parameter) + f":{parameter.width}" * (not is_usual)


def _reworded(parameter: Parameter, words: Iterator[str]) -> Parameter:
    if isinstance(struct := parameter.value, Struct):
        return replace(parameter, value=replace(struct, fields=tuple(_reworded(it, words) for it in struct.fields)))
    word = next(words)
    return parameter if word == _word(parameter) else replace(parameter, value=word)


def _other_units(kernel: Kernel, role: str) -> list[str]:
    if (own := kernel.spacings.get(role)) and own.unit != "capacity":
        alike = (
            name for name, it in spacings_of(type(kernel.op)).items() if it[:2] == own[:2] and it.unit != "capacity"
        )
        return [name for name in alike if name != role]
    return {"k": ["blocks"], "blocks": ["k"]}.get(role, [])


def _choices(kernel: Kernel, parameter: Parameter) -> Iterator[Choice]:
    """Nothing is taken away from a kernel, since it may be in just that part that its bug lies."""
    own, op, joined = _word(parameter), kernel.op, {role for shared in kernel.shared for role in shared}
    yield Choice(own, 0, repeats=sum(it.value == parameter.value for it in kernel.call.leaves) > 1)
    if own in POINTER_ROLES:
        # Two inputs of one shape that change places make another valid case, which is the op's own experiment.
        shapes = {it.role: (it.axes, op.format_of(it, kernel.x)) for it in op.operands}
        others = [it for it in sorted(kernel.roles & POINTER_ROLES) if shapes.get(it, it) != shapes.get(own, own)]
    elif own in kernel.roles:
        kind = FLOAT_ROLES if own in FLOAT_ROLES else kernel.roles - FLOAT_ROLES - POINTER_ROLES - joined
        others = [*sorted(kernel.roles & kind - {own}), *_other_units(kernel, own)]
    else:
        others = [it for it in (*op.axes, *op.sizes, "k") if isinstance(parameter.value, int)]
    yield from (Choice(it, 1, repeats=own not in kernel.roles) for it in others)


def _forgotten(kernel: Kernel) -> Iterator[Choice]:
    buffers = [it.role for it in kernel.op.operands if it.neutral is not None]
    strides = [it for it in roles_of(type(kernel.op)) if "_stride" in it and it.partition("_stride")[0] in kernel.roles]
    lacking = [it for it in strides if not kernel.has_stride(it.partition("_stride")[0])]
    yield from (Choice(it, 2) for it in (*lacking, *kernel.op.axes, *buffers) if it not in kernel.roles)


def _described(kernel: Kernel, words: Sequence[str]) -> Kernel | None:
    rest = iter(words)
    parameters = [_reworded(it, rest) for it in kernel.call.parameters]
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
    own = tuple(map(_word, kernel.call.leaves))
    choices = tuple(tuple(_choices(kernel, it)) for it in kernel.call.leaves)
    needs = tuple(need for need in needs_of(type(kernel.op)) if need & kernel.roles)
    options = [Options(("", kernel), 0, it, needs) for it in (choices, (*choices, tuple(_forgotten(kernel))))]
    unchanged = tuple(it[:1] for it in choices)
    for types, op, x in kernel.op.other_types(kernel.x):
        options.append(Options((types, replace(kernel, op=op, x=x)), OTHER_TYPES, unchanged))
    for _, (types, typed), chosen in takewhile(lambda it: it[0] <= MOST_CHANGED, cheapest(options)):
        words = tuple(it.word for it in chosen)
        if (types or words != own) and (other := _described(typed, words)):
            yield _Change(words, types), other


def _in_words(listed_words: Sequence[str], meant: Sequence[str]) -> str:
    changes = [(was, now) for was, now in zip(listed_words, meant, strict=False) if was != now]
    swaps = [f"{first} and {second}" for first, second in dict.fromkeys(map(tuple, map(sorted, changes)))]
    parts = [f"args ends with {word}" for word in meant[len(listed_words) :]]
    if changes and all(it[::-1] in changes for it in changes):
        parts.append(", and so do ".join([f"{swaps[0]} change places in args", *swaps[1:]]))
    elif changes:
        parts.append("it is given " + listed(f"{now} where args has {was}" for was, now in changes))
    return ", and ".join(parts)


def _diagnosis(kernel: Kernel, found: Attempt[_Change]) -> Diagnosis:
    if found.line.types:
        return Diagnosis("types", f"is right with {found.line.types} in the manifest")
    line = [f'args = "{", ".join(map(_text, found.kernel.call.parameters))}"']
    for name, value in found.kernel.built_in:
        setting = kernel.op.settings[name]
        if value != dict(kernel.built_in).get(name, setting.default):
            line.append(f"{name} = {toml_value(setting_value(setting, value))}")
    change = _in_words([_word(it) for it in kernel.call.leaves], found.line.words)
    return Diagnosis(
        "arguments", f"is right when {change}", f"check this line's args: it passes with {', '.join(line)}"
    )


def misdescribed(trials: Trials) -> Diagnosis | None:
    """Only where the line is far off on the easiest case, and another is right on hard ones too. A fault that only
    some values or sizes meet may go away under another description, which would be a false cause."""
    kernel, subject = trials.kernel, trials.subject
    require(len(trials.tally.passed) < trials.tally.cases / 2)
    if not (isinstance(subject, NativeSubject) and (probe := plain_probe(kernel)) and probe.suits(kernel)):
        raise Inconclusive
    outcome = trials.run(probe.case)
    if outcome.output is not None and not outcome.fault and probe.fit(outcome.output, None).is_near:
        return None
    with closing(Library(subject.library.build, subject.library.init, timeout=1)) as library:
        prober = Prober(library)
        found = Search(prober, Budget(MOST_RUNS, MOST_SECONDS, MOST_CRASHES, hangs=1)).best(_other_lines(kernel))
        if not (found and found.passes):
            return None
        # Where its own args do with another built-in setting, that is the cause, and the op's experiments name it.
        as_listed = replace(kernel, built_in=found.kernel.built_in)
        if as_listed != kernel and (fit := prober.fit(as_listed, plain_probe(as_listed))) and fit.passes:
            return None
        hard = (prober.fit(found.kernel, *it(found.kernel)) for it in (odd_probe, hazardous_probe))
        if not all(it.passes for it in hard if it):
            return None
    # Among the trials, which decide whether another build shares the diagnosis.
    is_other_case = found.line.types or found.kernel.refusal(trials.case)
    case = (plain_probe(found.kernel) or probe).case if is_other_case else trials.case
    outcome = trials.run(case, described=found.kernel)
    if outcome.output is None or outcome.fault or trials.judge(case, outcome.output, found.kernel).bad is not None:
        return None
    return _diagnosis(kernel, found)
