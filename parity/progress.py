"""How a long job tells how far it is."""

from collections.abc import Callable

Progress = Callable[[int, int, str], None]  # done, total, what comes next


def no_progress(done: int, total: int, what: str) -> None:
    pass
