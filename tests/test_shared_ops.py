import os

import parity
from parity.jobs.check import Checker


def test_sharing_ops_among_processes_changes_no_result(monkeypatch):
    here, check_op = [], Checker.check_op
    monkeypatch.setattr(Checker, "check_op", lambda self, op, builds: here.append(op) or check_op(self, op, builds))

    def checked_on(cores):
        here.clear()
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
        report = parity.check(isa="scalar", select="real or attn_q", against="haswell")
        return report.results, report.coverage, len(here)

    (results, coverage, all_ops), shared = checked_on(1), checked_on(2)
    assert {it.verdict for it in results} >= {"exact", "rounding"}
    assert shared == (results, coverage, (all_ops + 1) // 2)
