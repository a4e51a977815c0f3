import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "bench"
SHAPES = ("1536x1536", "8960x1536", "1536x151936")


def run(script, *words):
    return subprocess.run([sys.executable, SCRIPTS / script, *words], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("speedups", "scalar_hash", "verdicts"),
    [
        ((3, 3.5, 4), "same", ["held", "held", "held"]),
        ((2, 2.1, 2.2), "same", ["failed", "held", "held"]),
        ((3, 3, 3), "other", ["held", "failed", "held"]),
        ((6, 3, 3), "same", ["held", "held", "failed"]),
    ],
)
def test_each_prediction_can_fail(tmp_path, speedups, scalar_hash, verdicts):
    sizes = [
        {
            "shape": shape,
            "weights": 1,
            "cpu_seconds": {"vector": [1, 1, 50], "scalar": [0, speedup, speedup]},
            "output_sha256": {"vector": "same", "scalar": scalar_hash},
        }
        for shape, speedup in zip(SHAPES, speedups, strict=True)
    ]
    (tmp_path / "samples.json").write_text(json.dumps({"sizes": sizes}))
    done = run("dequant_verdicts.py", tmp_path / "samples.json")
    assert [line.split()[0] for line in done.stdout.splitlines()[-3:]] == verdicts
    assert done.returncode == ("failed" in verdicts)


def test_the_study_records_equal_outputs_but_other_sizes_prove_nothing(tmp_path):
    samples = tmp_path / "samples.json"
    assert run("dequant_study.py", samples, "--rounds", "2", "--shapes", "16x64").returncode == 0
    (size,) = json.loads(samples.read_text())["sizes"]
    assert size["output_sha256"]["vector"] == size["output_sha256"]["scalar"]
    assert {name: len(seconds) for name, seconds in size["cpu_seconds"].items()} == {
        "vector": 2,
        "scalar": 2,
        "fill": 2,
    }
    assert "these samples are not" in run("dequant_verdicts.py", samples).stderr
