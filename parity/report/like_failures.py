"""Puts a report's failures in order, and gathers those that look like one fault."""

from collections import Counter
from collections.abc import Iterable, Sequence

from parity.judge.result import WHOLE_MODEL, Result, is_known
from parity.verdicts import VERDICTS

MOST_LISTED_APART = 3  # kernels with one cause and different details; more than that are likely to share the fault

Failure = list[Result]  # one kernel, in the builds where it fails in the same way


def by_failure(results: Iterable[Result]) -> list[Failure]:
    """The results that are no pass and no known failure, worst first."""
    alike: dict[object, Failure] = {}
    for result in results:
        if not (result.verdict == "skipped" or result.is_pass or is_known(result)):
            failure = result.kernel, result.verdict, result.detail, result.differing, result.first
            alike.setdefault(failure, []).append(result)
    return sorted(alike.values(), key=lambda failure: -VERDICTS.index(failure[0].verdict))


def _family(result: Result) -> str:
    """Kernels of one family tend to share code: those of one op in all its types, or all of ggml's nodes."""
    if result.needs_bits or result.op == WHOLE_MODEL:
        return result.op.partition(" ")[0]
    return "nodes"


def by_fault(failures: Sequence[Failure]) -> list[list[Failure]]:
    """The failures in groups with one verdict and one cause, in the order of their first members."""

    def kind(failure: Failure) -> tuple[object, ...]:
        return failure[0].verdict, failure[0].cause, _family(failure[0])

    of_kind = Counter(map(kind, failures))
    groups: dict[object, list[Failure]] = {}
    for failure in failures:
        is_common = of_kind[kind(failure)] > MOST_LISTED_APART
        groups.setdefault((kind(failure), None if is_common else failure[0].detail), []).append(failure)
    return list(groups.values())
