import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
# The first release of each that runs on Node 24. GitHub is retiring Node 20.
ON_NODE_24 = {"actions/checkout": 5, "actions/upload-artifact": 6, "mamba-org/setup-micromamba": 3}


def test_no_action_runs_on_node_20():
    workflows = [*ROOT.glob(".github/workflows/*.yml"), *ROOT.glob("examples/*.yml")]
    used = {found for path in workflows for found in re.findall(r"uses: (\S+)@v(\d+)", path.read_text())}
    assert used
    assert [(name, major) for name, major in used if int(major) < ON_NODE_24[name]] == []
