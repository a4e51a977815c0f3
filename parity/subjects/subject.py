"""The one thing that every job asks of whatever computes an op: can you run this case, and what comes out."""

from abc import ABC, abstractmethod

from parity.native.libm import probe_libm
from parity.native.targets import Ran
from parity.ops.base import GUARDED, Case, Inconclusive, Layout, Outcome
from parity.subjects.kernel import Kernel
from parity.subjects.refusals import refusal


class Subject(ABC):
    kernel: Kernel
    build: str
    ran: Ran = "native"
    warnings: tuple[str, ...] = ()
    in_worker = True  # otherwise it runs in its caller's thread, and lays out its own memory

    @property
    def is_gpu(self) -> bool:
        """Whether the subject runs on a GPU, which calls no libm and whose bits no reference has."""
        return False

    @property
    def libm(self) -> dict[str, str]:
        return probe_libm()

    def takes(self, case: Case) -> bool:
        return refusal(self.kernel, case) is None

    def release(self) -> None:  # noqa: B027
        """Gives back the memory that large cases took."""

    def restart(self) -> None:
        """The next run is the first in a new process."""
        raise Inconclusive

    @abstractmethod
    def run(self, case: Case, layout: Layout = GUARDED) -> Outcome: ...
