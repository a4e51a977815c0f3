"""The commands, flags, Make targets, JSON keys and causes of release 0.1.0. Each may gain others, and lose none."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from typer.testing import CliRunner

from parity.cli import app
from parity.ops import OPS
from tests.release.user import DATA, FIXTURES, ROOT, json_of, released, run_module

NAMES = released("names")
# How data/NAME.json was written: the exit status, and the arguments.
RUNS = {
    "check": (1, "check --kernels faulty.toml -k length-37"),
    "check-model": (0, "check model.gguf --isa scalar -k dequant_q5_0_ref"),
    "init": (0, "init libmine.so"),
    "atlas": (0, "atlas -k 'matmul and q8_0 and (real or minus-128)'"),
    "replay": (1, "replay trace-flash.gguf --model model.gguf --kernels faulty.toml"),
    "diff-traces": (1, "diff trace.gguf trace-flash.gguf"),
    "diff-dumps": (1, "diff dump.gguf {fixtures}/dumps.gguf"),
    "bench": (0, "bench --isa scalar -k gemm_packed_q8_0 --shapes 64x64 --tokens 1 --rounds 1"),
    "dump": (0, "dump --llama {llama} -k scattered -o new.gguf"),
    "trace": (0, "trace model.gguf --llama {llama} --tokens 5,17,3 --steps 1 -o new-trace.gguf"),
}
HOSTS_BUILD = re.compile(r"^ours-.*")
KINDS = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}


def keys_of(value, path=""):
    """The path of every key, and with it the kind of every value but null."""
    found = {path} if value is None else {path, f"{path}: {KINDS[type(value)]}"}
    if isinstance(value, dict):
        return found.union(*(keys_of(item, f"{path}.{HOSTS_BUILD.sub('ours', key)}") for key, item in value.items()))
    if isinstance(value, list):
        return found.union(*(keys_of(item, f"{path}[]") for item in value))
    return found


def replay_as_the_release_did():
    """It had no flash attention, so its JSON also has the keys of a node that nothing runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OPS["flash_attn"], "nodes", ())
        assert CliRunner().invoke(app, [*shlex.split(RUNS["replay"][1]), "--json", "again.json"]).exit_code == 1
    return json.loads(Path("again.json").read_text())


def run_again(name, llama=None):
    if name == "replay":
        return replay_as_the_release_did()
    status, arguments = RUNS[name]
    return json_of(*(word.format(fixtures=FIXTURES, llama=llama) for word in shlex.split(arguments)), status=status)


@pytest.mark.parametrize("command", NAMES["flags"])
def test_a_command_keeps_its_flags(command):
    status, printed = run_module(*command.split(), "--help")
    assert status == 0, printed
    # Help may be coloured, and a flag counts only at the start of its own line.
    listed = re.findall(r"^[ │*]{1,6}((?:-[-\w]+,? +)+)", re.sub(r"\x1b\[[\d;]*m", "", printed), re.MULTILINE)
    assert set(NAMES["flags"][command].split()) - set(re.findall(r"-[-\w]+", " ".join(listed))) == set()


@pytest.mark.parametrize("folder", NAMES["make"])
def test_the_make_targets_remain(folder):
    database = subprocess.run(["make", "-pq", "Makefile"], cwd=ROOT / folder, capture_output=True, text=True).stdout
    phony = re.search(r"^\.PHONY:(.*)", database, re.MULTILINE)[1]
    assert set(NAMES["make"][folder].split()) - set(phony.split()) == set()


def test_the_causes_remain_documented():
    documented = re.findall(r"`([-a-z]+)`", (ROOT / "docs" / "verdicts.md").read_text())
    assert set(NAMES["causes"]) - set(documented) == set()


@pytest.mark.usefixtures("in_release_folder")
@pytest.mark.parametrize("name", RUNS)
def test_a_command_keeps_its_json_keys(name, request):
    old = released(name)
    new = run_again(name, request.getfixturevalue("conda_llama") if "{llama}" in RUNS[name][1] else None)
    assert all(new.get(key) == old[key] for key in ("schema", "command") if key in old)
    assert keys_of(old) - keys_of(new) == set()


def test_the_json_of_the_release_is_joined_into_a_page(tmp_path):
    files = [DATA / f"{name}.json" for name in ("check", "replay", "atlas", "bench")]
    status, printed = run_module("parity", "report", *files, "--html", tmp_path / "all.html")
    assert status == 0, printed
    page = (tmp_path / "all.html").read_text()
    assert [word for word in ("subtract", "trace-flash.gguf", "haswell", "gemm_packed_q8_0") if word not in page] == []


def test_bad_input_exits_2(tmp_path):
    status, printed = run_module("parity", "check", "--kernels", tmp_path / "absent.toml")
    assert status == 2
    assert "absent.toml" in printed
