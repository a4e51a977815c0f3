"""How a long job tells how far it is."""

from collections.abc import Callable

Progress = Callable[[int, int, str], None]  # done, total, what comes next


def no_progress(done: int, total: int, what: str) -> None:
    pass


def part_of(progress: Progress, part: int, parts: int, prefix: str = "") -> Progress:
    """The progress of one of a job's equal parts, which are numbered from 0."""
    return lambda done, total, what: progress(part * (total or 1) + done, parts * (total or 1), prefix + what)
