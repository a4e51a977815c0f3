"""Says how the float order of a sound matmul differs from the reference's."""

from dataclasses import replace
from functools import cache
from itertools import islice

from parity.arrays import first_place
from parity.formats import Coded, Plain
from parity.ops.base import Diagnosis, Reference
from parity.ops.blocks.lab import BlockLab
from parity.ops.matmul import order_search
from parity.ops.matmul.bound import bound_of
from parity.ops.matmul.order_search import Accumulators, Sample
from parity.ops.matmul.orders.builds import BUILDS, matmul_order
from parity.ops.matmul.orders.float_dot import FloatDot
from parity.ops.matmul.orders.order import DotOrder, Mins, Order
from parity.ops.matmul.orders.ports import ByGroups, ByPanels
from parity.ops.matmul.orders.sums import TREE_WORDS, WALK_WORDS, Sum, describe_lanes
from parity.ops.matmul.quantizing import tie_rule
from parity.words import listed

Differences = dict[str, str]  # by cause, the weightiest first
MOST_ORDERS_COMPARED = 12
PANEL_LENGTHS = 9  # powers of two, in blocks
FUSING = {True: "multiplies and adds are fused (FMA)", False: "multiplies and adds are not fused (no FMA)"}
ZERO_POINT = {
    True: "subtracts the zero point from each code before multiplying",
    False: "multiplies the unsigned codes and subtracts the zero point times the activations' sums from other lanes",
}
WITHOUT_FMA = ("x64", "sse42", "sandybridge", "ivybridge")
LEGEND = " [dw, dx: the blocks' scales; S: an integer sum]"
DESCRIBED_BY_SCALES = {"scale-grouping", "mins-order", "tail-order"}  # the causes whose details need the legend
SEARCHED = "fused multiply-adds, reduction trees, groupings of the scales and places of the mins"


def _fusings(order: DotOrder | None) -> list[bool]:
    """For the main sum, the mins and the tail, whether anything is fused."""
    if order is None:
        return [False] * 3
    mins, paired = order.mins or Mins("term"), order.sum.paired not in (None, "neither")
    return [order.sum.fused or paired, mins.sum.fused or mins.fused != "neither", any(_fusings(order.tail))]


def _slots(main: Sum) -> str:
    lanes = describe_lanes(main.lanes) if main.lanes else "one lane"
    return f"{main.accumulators} accumulators of {lanes}" if main.accumulators > 1 else lanes


def _tree(main: Sum) -> str:
    return TREE_WORDS[main.tree] + (f" after merging the accumulators {TREE_WORDS[main.merge]}" if main.merge else "")


def _walk(main: Sum) -> str:
    return "two at a time" if main.paired else WALK_WORDS[main.walk]


def _grouping(order: DotOrder) -> str:
    step = f" every {order.sum.step} elements" if order.sum.step else ""
    return order.grouping + step


def _unfused(order: DotOrder) -> DotOrder:
    def plain(main: Sum) -> Sum:
        return replace(main, fused=False, paired=main.paired and "neither")

    mins = order.mins and Mins(order.mins.place, plain(order.mins.sum))
    return replace(order, sum=plain(order.sum), mins=mins, tail=order.tail and _unfused(order.tail))


def differences(order: DotOrder, base: DotOrder) -> Differences:
    """How a kernel's `order` differs from a reference's `base`: a sentence for each cause, the weightiest first."""
    ours, theirs, found = order.sum, base.sum, {}
    if ours.double and not theirs.double:
        found["double-accumulation"] = "it accumulates in double precision"
    elif theirs.double and not ours.double:
        found["float-accumulation"] = "it accumulates in float32, where the reference does in double precision"
    if _slots(ours) != _slots(theirs):
        found["lanes"] = f"it sums in {_slots(ours)}, not in {_slots(theirs)}"
    elif _tree(ours) != _tree(theirs) and ours.accumulators << len(ours.lanes) > 2:
        found["reduction-tree"] = f"its lanes are added up {_tree(ours)}, not {_tree(theirs)}"
    if _walk(ours) != _walk(theirs):
        found["block-order"] = f"it sums the blocks {_walk(ours)}, not {_walk(theirs)}"
    if _grouping(order) != _grouping(base):
        found["scale-grouping"] = f"it forms {_grouping(order)}, not {_grouping(base)}"
    elif (order.zero_point_lanes is None) != (base.zero_point_lanes is None):
        ways = ZERO_POINT[order.zero_point_lanes is None], ZERO_POINT[base.zero_point_lanes is None]
        found["scale-grouping"] = "it {}, where the reference {}".format(*ways)
    plain, plain_base = _unfused(order), _unfused(base)
    if order.mins and plain.mins != plain_base.mins:
        found["mins-order"] = f"it has the {order.mins.describe()}"
    if plain.tail != plain_base.tail and "lanes" not in found:
        found["tail-order"] = (
            f"it sums a leftover block {'as ' + order.tail.describe() if order.tail else 'in its lanes'}"
        )
    if not ours.double:
        pairs = list(zip(_fusings(order), _fusings(base), strict=True))
        if (True, False) in pairs:
            found["fused-multiply-add"] = FUSING[True]
        elif (False, True) in pairs:
            found["not-fused"] = FUSING[False]
    if not found and order != base:
        found["fused-multiply-add"] = "it fuses the other one of two products (FMA)"
    return found


def _weight(found: Differences) -> int:
    """A compiler flag is the likeliest difference, and other lanes the least likely."""
    return sum({"fused-multiply-add": 1, "not-fused": 1, "lanes": 3}.get(cause, 2) for cause in found)


def _bases(lab: BlockLab) -> dict[Reference, DotOrder]:
    """The orders that would pass, the closest reference's first."""
    references = sorted(lab.history.allowed, key=lambda reference: reference != lab.history.closest)
    orders = {reference: matmul_order(reference.build, reference.path, lab.format) for reference in references}
    resolved = {reference: order.for_batch(lab.case.tokens) for reference, order in orders.items() if order}
    return {reference: order for reference, order in resolved.items() if isinstance(order, DotOrder)}


def _against_bases(lab: BlockLab, orders: list[DotOrder]) -> Diagnosis:
    pairs = [(differences(order, base), order, name) for order in orders for name, base in _bases(lab).items()]
    found, order, name = min(pairs, key=lambda pair: _weight(pair[0]), default=({}, orders[0], None))
    if _weight(found) == 1:
        detail = f"same order as {name}, but {listed(found.values())}"
    elif found:
        detail = f"like {name}, but {listed(found.values())}. Its order is {order.describe()}"
    else:
        detail = f"its order is {order.describe()}" + (f", as for {name} in the pinned llama.cpp" if name else "")
    if look_alike := min((differences(other, order) for other in orders if other != order), key=_weight, default=None):
        detail += f". These inputs cannot tell that from an order in which {listed(look_alike.values())}"
    if _weight(found) != 1 or (look_alike and look_alike.keys() & DESCRIBED_BY_SCALES):
        detail += LEGEND
    return Diagnosis(next(iter(found), "other-order"), detail)


def _float_dot(lab: BlockLab, order: FloatDot) -> Diagnosis:
    """Diagnoses a kernel that takes a plain float dot product in `order`. No reference has a known order of this kind,
    so one is sought for the reference's bits too."""
    detail, case, ideal = f"its order is {order.describe()}", lab.case, lab.finding.ideal
    if not isinstance(lab.format, Plain):
        return Diagnosis("float-products", f"dequantizes both sides first: {detail}")
    count = order.sum.accumulators << len(order.sum.lanes)
    if ideal is not None and "bias" not in case:
        part = Sample(case.take(rows=slice(8), tokens=slice(4)), ideal[:4, :8])
        for slots in dict.fromkeys((count, 32, 64, 16, 0)):
            for base in order_search.float_dots(lab, Accumulators((), slots), part)[:1]:
                # As many slots hold the same elements, however they are grouped into vectors.
                grouped_alike = replace(base.sum, lanes=order.sum.lanes, accumulators=order.sum.accumulators)
                if found := differences(DotOrder(order.sum), DotOrder(grouped_alike if slots == count else base.sum)):
                    return Diagnosis(next(iter(found)), f"like {lab.history.closest}, but {listed(found.values())}")
    return Diagnosis("double-accumulation" if order.sum.double else "other-order", detail)


def _compared(lab: BlockLab, orders: list[Order]) -> Diagnosis:
    if isinstance(orders[0], FloatDot):
        return _float_dot(lab, orders[0])
    return _against_bases(lab, [order for order in orders if isinstance(order, DotOrder)])


def _by_probes_alone(lab: BlockLab, found: Accumulators) -> Diagnosis:
    """Diagnoses a kernel whose bits no order gives. What the probes show may be enough to set it apart from every
    reference."""
    if not found.count:
        return Diagnosis("double-accumulation", f"probes show {found.describe()}")
    fuses, bases, closest = order_search.probe_fusing(lab, found), _bases(lab), lab.history.closest
    detail = f"probes show {found.describe()}, and that {FUSING[fuses]}"
    rest = f"no known order of that kind gives its bits, with any of the usual {SEARCHED}"
    if bases and all((base.sum.lanes, base.sum.accumulators) != (found.lanes, found.count) for base in bases.values()):
        return Diagnosis("lanes", f"{detail}. No reference sums in those lanes. There may be more to it: {rest}")
    if fuses and closest and closest.build in WITHOUT_FMA:
        return Diagnosis("fused-multiply-add", f"{detail}, unlike {closest}'s. There may be more to it: {rest}")
    return Diagnosis("other-order", f"{detail}, but {rest}")


def _bias_first(lab: BlockLab, orders: list[Order], sample: Sample) -> Diagnosis | None:
    case, fmt = sample.case, lab.format
    if "bias" not in case or not isinstance(fmt, Coded):
        return None
    if any(
        isinstance(order, DotOrder) and sample.equals(order.from_start(fmt, case["w"], case.x, case["bias"]))
        for order in orders
    ):
        return Diagnosis("bias-first", "starts each sum from the bias, which llama.cpp adds to the finished sum")
    return None


def _unknown_tail(lab: BlockLab, orders: list[Order]) -> Diagnosis:
    found = _compared(lab, orders)
    if found.cause in ("other-order", "tail-order"):
        return Diagnosis(
            "tail-order", f"sums what is left after whole turns in another order. Before that, {found.detail}"
        )
    return replace(found, detail=f"{found.detail}. What is left after whole turns goes in an order of its own")


def _by_panels(lab: BlockLab, inner_orders: list[Order], first: Sample) -> Diagnosis | None:
    lengths = [lab.unit << shift for shift in range(PANEL_LENGTHS) if lab.unit << shift < lab.case.k]
    panelled = (ByPanels(inner, length) for length in lengths for inner in dict.fromkeys(inner_orders))
    confirming = cache(lambda length: order_search.take_sample(lab, 3 * length // lab.unit + 1))
    order = next(
        (blocked for blocked in panelled if first.follows(blocked) and confirming(blocked.elements).follows(blocked)),
        None,
    )
    if order is None:
        return None
    return Diagnosis("block-order", f"is blocked along K: its order is {order.describe()}{LEGEND}")


def _known(lab: BlockLab) -> list[Order]:
    """Those of llama.cpp's builds, which ports tend to follow."""
    orders = (matmul_order(build, "vec_dot", lab.format) for build in BUILDS)
    return list(dict.fromkeys(order for order in orders if order))


def diagnose_order(lab: BlockLab) -> Diagnosis:
    """Finds the order in which a sound kernel sums, and says how that differs from the references' orders."""
    if lab.case.floats_only and (found := tie_rule(lab)):
        return found
    odd = order_search.take_sample(lab, 11 if lab.unit == 32 else 5)
    exact = bound_of(odd.case).exact
    if odd.equals(exact):
        return Diagnosis("double-accumulation", "works in double precision: each output is the exact sum, rounded once")
    accumulators = order_search.probe_accumulators(lab)
    fitting = [order for order in _known(lab) if odd.follows(order)]
    whole_turns = list(order_search.search(lab, accumulators)[:MOST_ORDERS_COMPARED])
    for order in whole_turns:
        fitting += islice((tailed for tailed in order_search.with_tails(order, lab.format) if odd.follows(tailed)), 3)
    if not fitting and isinstance(lab.format, Coded) and lab.format.groups > 1:
        subtotals = (ByGroups(fused, mins) for fused in (False, True) for mins in (None, *order_search.FUSINGS))
        if by_groups := next(filter(odd.follows, subtotals), None):
            return Diagnosis(
                "scale-grouping", f"scales each group in float: its order is {by_groups.describe()}{LEGEND}"
            )
    token, row = first_place(lab.bad)
    window = slice(token, token + 4), slice(row, row + 8)
    first = Sample(lab.case.take(rows=window[1], tokens=window[0]), lab.got[window])
    if confirmed := [order for order in dict.fromkeys(fitting) if first.follows(order)]:
        return _compared(lab, confirmed)
    if found := _by_panels(lab, [*fitting[:2], *whole_turns[:2], *_known(lab)[:1]], first):
        return found
    if not fitting:
        # What fits a short row of whole turns must fit a long one too, or the tail is not what differs.
        long = order_search.take_sample(lab, 48 if lab.unit == 32 else 12)
        lasting = [order for order in whole_turns if long.follows(order)]
        return _unknown_tail(lab, lasting) if lasting else _by_probes_alone(lab, accumulators)
    if lab.case.k % lab.unit:
        return _unknown_tail(lab, fitting)
    return _bias_first(lab, fitting, first) or Diagnosis(
        "other-order",
        f"at K = {odd.case.k} its order is {fitting[0].describe()}, but that does not give its bits on "
        f"{lab.case.name} (K = {lab.case.k}, {lab.case.tokens} x {lab.case.rows} outputs)",
    )
