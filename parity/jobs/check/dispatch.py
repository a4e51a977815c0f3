"""Runs cases on all the builds at once, each build in a thread of its own, a few cases ahead of the judge."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from threading import Event
from typing import TypeVar

from parity.judge.probes import Probe, probes_for, probes_of
from parity.ops.base import Case, InLlama, Outcome
from parity.subjects.subject import Subject

CASES_AHEAD = 3
T = TypeVar("T")


@dataclass(frozen=True)
class Runs:
    """What one kernel made of one case, and of its probes."""

    subject: Subject
    whole: Outcome
    probed: list[tuple[Probe, Outcome]]


class Dispatcher:
    def __init__(self, has_threads: bool = True) -> None:
        self._has_threads = has_threads
        self._threads: dict[str, ThreadPoolExecutor] = {}
        self._stopped = Event()

    def stop(self) -> None:
        """Starts no more runs. Those under way end when their workers do."""
        self._stopped.set()

    def close(self) -> None:
        self.stop()
        for thread in self._threads.values():
            thread.shutdown(cancel_futures=True)

    def run(self, work: Iterable[tuple[Case, Sequence[Subject]]]) -> Iterator[tuple[Case, list[Runs]]]:
        """Runs each case on its subjects, and yields the runs in the order given. A kernel that has crashed is run no
        further."""
        crashed: set[Subject] = set()
        started: deque[tuple[Case, list[Future[Runs | None]]]] = deque()

        def oldest() -> tuple[Case, list[Runs]]:
            case, futures = started.popleft()
            return case, [runs for future in futures if (runs := future.result())]

        for case, subjects in work:
            probes = probes_of(case)
            started.append(
                (
                    case,
                    [self.start(subject, partial(self._run, subject, case, probes, crashed)) for subject in subjects],
                )
            )
            if len(started) > CASES_AHEAD:
                yield oldest()
        while started:
            yield oldest()

    @property
    def goes_on(self) -> bool:
        return not self._stopped.is_set()

    def start(self, subject: Subject, task: Callable[[], T]) -> Future[T]:
        if not (self._has_threads and subject.in_worker):  # a callable may hold state of its caller's thread
            done: Future[T] = Future()
            done.set_result(task())
            return done
        if subject.build not in self._threads:
            self._threads[subject.build] = ThreadPoolExecutor(1)
        return self._threads[subject.build].submit(task)

    def _run(self, subject: Subject, case: Case, probes: list[Probe], crashed: set[Subject]) -> Runs | None:
        if subject in crashed or self._stopped.is_set():
            return None
        if InLlama.of(case.op).libm:
            _ = subject.libm  # probed here and cached, because the judge's thread must not talk to the worker
        last = subject.run(case)
        runs = Runs(subject, last, [])
        for probe in probes_for(subject.kernel, probes):
            if last.fault or self._stopped.is_set():
                break
            last = subject.run(probe.case, probe.layout)
            runs.probed.append((probe, last))
        if last.fault and last.fault.verdict != "wrong":
            crashed.add(subject)
        return runs
