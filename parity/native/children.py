"""Sees to it that no process that we start outlives us."""

import fcntl
import os
import signal
import subprocess
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class ProcessGroup:
    """A child and whatever it starts. They are killed by `end`, and by the system if we die first."""

    def __init__(self, command: Sequence[str], pass_fds: Sequence[int] = (), **options: Any) -> None:
        their_end, lifeline = os.pipe()
        with os.fdopen(their_end, "rb") as pipe:
            self.leader: subprocess.Popen[bytes] = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=(*pass_fds, their_end), process_group=0, **options
            )
            # The system closes our end of the pipe however we end, and then signals the group that owns the other.
            fcntl.fcntl(pipe, fcntl.F_SETOWN, -self.leader.pid)
            fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
        self.end = weakref.finalize(self, _kill, self.leader, lifeline)


def _kill(leader: subprocess.Popen[bytes], lifeline: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGKILL)
    leader.kill()  # it may have left its group
    leader.wait()
    os.close(lifeline)


def private_bytes(pid: int) -> int:
    """The memory that a process has touched, without files and what it shares with us."""
    _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_text().split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def descendants(ancestor: int) -> Iterator[int]:
    children: dict[int, list[int]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        with suppress(OSError, IndexError):  # it has ended
            parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1]
            children.setdefault(int(parent), []).append(int(pid))
    waiting = [ancestor]
    while waiting:
        below = children.pop(waiting.pop(), [])
        waiting += below
        yield from below


class Ended(BaseException):
    """A signal has told us to stop. `status` is the one that a shell gives for it."""

    def __init__(self, number: int) -> None:
        self.status = 128 + number


def _on_ending(number: int, _: FrameType | None) -> None:
    # Compilers and make remove their own files on SIGTERM, and the threads that wait for them are set free.
    for pid in descendants(os.getpid()):
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGTERM)
    raise Ended(number)


def raise_on_endings() -> None:
    """For a program's main function: Ctrl-C, SIGTERM and SIGHUP all stop its children and unwind it with `Ended`."""
    for number in ENDING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _on_ending)
