"""Makes the fault of a kernel that keeps state repeatable: each run has a new process, and the same calls before it."""

from dataclasses import replace
from typing import Any

import numpy as np

from parity.inputs.case import Case
from parity.native.invoke import NativeSubject
from parity.native.placement import Layout
from parity.native.subject import GUARDED, Outcome


class AfterEarlierCalls(NativeSubject):
    """First on buffers of zeros, which a cache would keep; then on the case, which a running sum would add up.

    The reproducer makes the same calls."""

    def run(self, case: Case, layout: Layout = GUARDED) -> Outcome:
        self.library.close()
        inputs = {name: getattr(case, name) for name in ("x", "w", "x_float")}
        zeros: dict[str, Any] = {name: np.zeros_like(it) for name, it in inputs.items() if it is not None}
        for earlier in (replace(case, **zeros), case):
            super().run(earlier, layout)
        return super().run(case, layout)
