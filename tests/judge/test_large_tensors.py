import tracemalloc

import numpy as np

from parity.judge import case_judge
from parity.judge.case_judge import CaseJudge
from parity.ops.soft_max.rows import SoftMax
from parity.reference.oracle import Given


def test_a_replay_judges_every_row_of_a_large_tensor_in_little_memory(monkeypatch):
    monkeypatch.setattr(case_judge, "VALUES_AT_ONCE", 4096)
    x = np.random.default_rng(0).normal(size=(1001, 256)).astype(np.float32)
    right = np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)
    wrong = right.copy()
    wrong[-1, -1] *= 2
    judge = CaseJudge(SoftMax().case("scores", x=x), Given(right, "trace", {}), spot_check=True)
    tracemalloc.start()
    verdict = judge.soundness(right, None).verdict
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (verdict, peak < 4 * x.nbytes) == ("rounding", True)
    assert np.argwhere(judge.soundness(wrong, None).bad).tolist() == [[1000, 255]]
