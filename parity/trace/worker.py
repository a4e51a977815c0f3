"""Runs a function that calls llama.cpp in a process of its own, so that an abort() is only an error."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Generator
from typing import IO, Any, Concatenate, ParamSpec

from parity.errors import ParityError
from parity.native.process import WORKER_ENVIRONMENT

Send = Callable[[object], None]
Arguments = ParamSpec("Arguments")
LOG_LINES = 6


def in_worker(
    job: Callable[Concatenate[Send, Arguments], None], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Generator[Any, None, None]:
    """Yield what `job(send, ...)` sends. Closing the generator ends the worker."""
    command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=os.environ | WORKER_ENVIRONMENT) as process,
    ):
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            pickle.dump((job, args, kwargs), process.stdin)
            process.stdin.close()
            while (message := pickle.load(process.stdout)) is not None:
                if isinstance(message, ParityError):
                    raise ParityError(f"{message}{_tail(log)}")
                yield message
        except (EOFError, pickle.UnpicklingError, BrokenPipeError):
            status = process.wait()
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise ParityError(
                f"llama.cpp stopped ({how}); check that this build can run the model with these options{_tail(log)}"
            ) from None
        finally:
            process.kill()


def _tail(log: IO[bytes]) -> str:
    log.seek(0)
    lines = log.read().decode(errors="replace").strip().splitlines()[-LOG_LINES:]
    return "".join(f"\n  {line}" for line in lines)


def serve() -> None:
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever llama.cpp prints must not reach the channel

    def send(message: object) -> None:
        pickle.dump(message, channel, pickle.HIGHEST_PROTOCOL)
        channel.flush()

    job, args, kwargs = pickle.load(sys.stdin.buffer)
    try:
        job(send, *args, **kwargs)
    except ParityError as error:
        send(error)
    send(None)
