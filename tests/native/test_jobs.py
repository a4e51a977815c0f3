"""Python jobs in a worker. Each is source text for `eval`, so that the worker need not import pytest."""

import time

import pytest

from parity.errors import ParityError
from parity.native.process import Crash, Worker
from parity.native.targets import Runtime


class Job:
    """Unpickles as a function of `send` that evaluates the expression."""

    def __init__(self, expression):
        self.source = f"lambda send, load=__import__: {expression}"

    def __reduce__(self):
        return eval, (self.source, {})


def stream(expression, seconds=60):
    return Worker(Runtime()).stream(seconds, Job(expression))


def test_a_worker_starts_without_numpy():
    assert list(stream("(send('numpy' in load('sys').modules), send(None))")) == [False, None]


def test_the_limit_is_on_silence():
    assert list(stream("[(load('time').sleep(0.3), send(i)) for i in range(5)]", 1)) == [0, 1, 2, 3, 4]
    with pytest.raises(Crash, match="within 1 s: stuck"):
        list(stream("(print('stuck'), send(0), load('time').sleep(100))", 1))


def test_a_slow_reader_is_no_hang():
    messages = stream("(send(0), send(bytes(1 << 22)))", 1)
    next(messages)
    time.sleep(1.3)
    assert list(messages) == [bytes(1 << 22)]


def test_errors_say_what_happened():
    with pytest.raises(ParityError, match="No such file"):
        list(stream("open('')"))
    with pytest.raises(Crash, match="ZeroDivisionError"):
        list(stream("1 / 0"))


def test_closing_the_stream_ends_the_worker():
    worker = Worker(Runtime())
    messages = worker.stream(60, Job("(send(0), load('time').sleep(100))"))
    next(messages)
    messages.close()
    assert not worker.alive
