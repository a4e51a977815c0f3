"""Makes the fault of a kernel that keeps state repeatable: each run has a new process, and the same calls before it."""

import numpy as np

from parity.diagnose.trials import Prepare
from parity.ops.base import GUARDED, Case, Layout, Outcome
from parity.subjects.invocation import NativeSubject


class AfterEarlierCalls(NativeSubject):
    """Makes two calls before each run: on zeros, which a cache would keep, and on the case, which a running sum would
    add up.

    The reproducer makes the same calls."""

    def run(self, case: Case, layout: Layout = GUARDED, prepare: Prepare | None = None) -> Outcome:
        self.library.close()
        zeros = {role: np.zeros_like(case[role]) for role in ("w", "x", "x_float") if role in case}
        for earlier in (case.having(**zeros), case):
            super().run(earlier, layout)
        return super().run(case, layout, prepare)
