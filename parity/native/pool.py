"""A process pool for parity's own Python code. Its processes never outlive their parent's use of them."""

import multiprocessing
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from threading import Thread
from types import ModuleType
from typing import Any, TypeVar

from parity.errors import ParityError
from parity.native.startup import quick_imports

Item = TypeVar("Item")
Value = TypeVar("Value")
SAFE_PATH = "PYTHONSAFEPATH"


@contextmanager
def map_in_processes(function: Callable[[Item], Value], items: Sequence[Item]) -> Iterator[Iterator[Value]]:
    """Start `function` on each item in a process of its own, and give an iterator over the results.

    The caller is free to work meanwhile. Leaving the block ends the processes at once, finished or not.
    """
    if not items or multiprocessing.current_process().daemon:  # a worker of the user's own pool may not have children
        yield map(function, items)
        return
    # A fork would copy our threads' locks and our workers' sockets.
    context = multiprocessing.get_context("spawn")
    their_end, lifeline = context.Pipe(duplex=False)
    with ExitStack() as cleanup, their_end, lifeline:
        with _apart_from_the_callers_script():
            pool = ProcessPoolExecutor(len(items), context, _start_process, (their_end, pickle.dumps(function)))
            results = cleanup.enter_context(pool).map(function, items)
        try:
            yield results
        except BrokenProcessPool:
            raise ParityError("One of parity's processes was killed, perhaps for lack of memory.") from None


@contextmanager
def _apart_from_the_callers_script() -> Iterator[None]:
    """Keep a spawned process from running the caller's main module again, or importing from the current folder.

    A script that calls `parity.check` then needs no `if __name__ == "__main__"`.
    """
    main, is_already_safe = sys.modules["__main__"], SAFE_PATH in os.environ
    sys.modules["__main__"] = ModuleType("__main__")
    os.environ.setdefault(SAFE_PATH, "1")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
        if not is_already_safe:
            del os.environ[SAFE_PATH]


def _start_process(lifeline: "Connection[Any, Any]", pickled_function: bytes) -> None:
    def end_with_parent() -> None:
        lifeline.poll(None)  # nothing is ever sent, so this returns when the parent closes its end or dies
        os._exit(0)

    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # only the parent reports a Ctrl-C
    Thread(target=end_with_parent, daemon=True).start()
    with quick_imports():
        pickle.loads(pickled_function)  # imports what the function needs
