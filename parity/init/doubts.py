"""Whether names and types alone are reason enough to trust a line."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import takewhile

from parity.init.entry import Entry
from parity.init.readings import Reading, args_text
from parity.inputs.noise import Noise
from parity.ops.base import CaseMaker, Op
from parity.subjects.kernel import Kernel
from parity.subjects.manifest_values import open_settings
from parity.subjects.role_search import AGAINST, HINTED
from parity.words import listed

CLEAR_LEAD = 1.4  # of the likeliest reading, over any other that would compute something else
UNPLACED = "?"  # no manifest takes it


def named_setting(reading: Reading, kernel: Kernel) -> str:
    """A doubt: its name speaks of a setting that it must then have built in, at a value that may seldom show."""
    known = {*kernel.told, *dict(kernel.built_in), *kernel.op.name.split("_")}
    named = (name for name in kernel.op.settings if name not in known and reading.export.name.has(name))
    return next((f"its name says that it has a {name} built in, but not which" for name in named), "")


@cache
def _commute(op: Op, first: str, second: str) -> bool:
    operands = {operand.role: operand for operand in op.operands}
    case_maker = CaseMaker.of(op)
    if operands[first].axes != operands[second].axes or len(case_maker.largest) > 2:
        return False
    case = case_maker.random(Noise("commuting"), {**case_maker.pool_lines, "k": 2 * case_maker.k_unit(None)})
    if first not in case or second not in case:
        return False
    value = op.arithmetic(case).value
    swapped = case.having(**{first: case[second], second: case[first]})
    return value is not None and op.arithmetic(swapped).judge(value.astype(op.out_dtype)).bad is None


def _disputed(best: Reading, rival: Reading) -> list[int]:
    """Two inputs that change places are no dispute where the result is the same."""
    places = [at for at, (ours, theirs) in enumerate(zip(best.words, rival.words, strict=True)) if ours != theirs]
    kernel, roles = best.kernel, {reading.words[at] for at in places for reading in (best, rival)}
    if len(places) != 2 or len(roles) != 2 or not roles <= {operand.role for operand in kernel.op.operands}:
        return places
    is_one_product = kernel.x is kernel.op.format and not kernel.axes
    return [] if is_one_product or _commute(kernel.op, *sorted(roles)) else places


def _axes_out_of_order(best: Reading) -> Iterator[str]:
    for operand in best.kernel.op.operands:
        outer = [axis for axis in operand.axes[:-1] if axis in best.words]
        if operand.role in best.words and outer != sorted(outer, key=best.words.index):
            yield f"its sizes are not in the order of {operand.role}[{', '.join(operand.axes)}]"


def _unknown_settings(best: Reading) -> list[str]:
    """Those on which kernels differ, and those that such a function usually takes."""
    kernel, usual = best.kernel, best.resemblance.spelling.args.split(", ")
    lacking = [
        role for role in usual if role in kernel.op.settings and role not in (*kernel.told, *dict(kernel.built_in))
    ]
    return list(
        dict.fromkeys([*(name for name in open_settings(kernel) if not kernel.op.settings[name].only_with), *lacking])
    )


def drafted(readings: Iterator[Reading]) -> Entry:
    """The likeliest, with a reason for each doubt."""
    best = next(readings)
    rivals: Sequence[Reading] = list(takewhile(lambda reading: reading.cost < best.cost + CLEAR_LEAD, readings))
    same_op = [
        reading
        for reading in rivals
        if reading.resemblance.op is best.resemblance.op and reading.prototype == best.prototype
    ]
    unplaced = [at for at in best.leaps if best.choices[at].is_literal]
    guessed = {at for reading in same_op for at in _disputed(best, reading)}
    guessed |= {at for at, choice in enumerate(best.choices) if choice.is_leap or choice.cost >= AGAINST}
    doubts = [f"no role fits `{best.prototype.parameters[at]}`" for at in unplaced]
    if strange := best.resemblance.strange:
        doubts.append(f"{listed(f'`{word}`' for word in strange)} in its name may make it another function")
    if other := next((reading for reading in rivals if reading.resemblance.op is not best.resemblance.op), None):
        doubts.append(f"its name suits [{other.kernel.op.name}] as well")
    guesses = best.guesses(sorted(guessed - set(unplaced)))
    if any(reading.typing != best.typing for reading in same_op):
        guesses = [*(best.typing.guesses or [f"its types are {listed(best.typing.keys.values())}"]), *guesses]
    lengths = (at for at, choice in enumerate(best.choices) if choice.word == "k" and choice.cost >= HINTED)
    units = [f"{best.called(at)} counts elements, not blocks" for at in lengths if best.kernel.op.format.block_size > 1]
    if units and any(best.export.name.bare):  # it does not use ggml's names, so it need not keep its customs
        guesses += units
    if guesses:
        doubts.append(f"it is only a guess that {listed(guesses)}")
    if settings := _unknown_settings(best):
        doubts.append(f"nothing says which {listed(settings)} it has built in")
    untold = {axis: size for axis, size in best.kernel.op.sizes.items() if size.or_else and axis not in best.words}
    doubts += (f"nothing says whether {axis} is {size.otherwise} or {size.or_else}" for axis, size in untold.items())
    doubts += filter(None, [named_setting(best, best.kernel), *_axes_out_of_order(best)])
    args = args_text(best.prototype, [UNPLACED if at in unplaced else word for at, word in enumerate(best.words)])
    helpers = [key for key, value in best.keys.items() if isinstance(value, str) and value.endswith(")")]
    minor = [] if doubts else [*best.typing.guesses, *units, *helpers]
    return replace(best.entry, keys=best.keys | {"args": args}, guesses=minor, why="; ".join(doubts))
