"""The commands, flags, Make targets, JSON keys and causes of release 0.1.0. Only a new schema may lose a key."""

import re
import shlex
import subprocess

import pytest

from parity.ops.base import FIXES
from tests.release.user import DATA, FIXTURES, ROOT, json_of, released, run_module

NAMES = released("names")
# How data/NAME.json was written: the exit status, and the arguments. `check` had faulty.toml.
RUNS = {
    "check": (1, "check --kernels fixable.toml -k length-37"),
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
# The commands whose schema number has gone up, with the keys that they lost.
REMOVED = {"replay": (".nodes_total", ".nodes_checked", ".chains[].nodes"), "diff": (".diverged",), "bench": ()}
# The release had no kernel for flash attention, so its replay filled lists that are empty today.
EMPTY_TODAY = {"replay": (".chains[].unsupplied[]", ".chains[].broken", ".fits.ours[]")}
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


def run_again(name, llama=None):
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


def test_the_causes_remain():
    assert set(NAMES["causes"]) - set(FIXES) == set()


@pytest.mark.usefixtures("in_release_folder")
@pytest.mark.parametrize("name", RUNS)
def test_a_command_keeps_its_json_keys(name, request):
    old = released(name)
    new = run_again(name, request.getfixturevalue("conda_llama") if "{llama}" in RUNS[name][1] else None)
    command = old.get("command", name)  # the release's `init` wrote neither that nor a schema
    assert (new["command"], new["schema"]) == (command, 2 if command in REMOVED else 1)
    excused = REMOVED.get(command, ()) + EMPTY_TODAY.get(name, ())
    lost = {key.partition(":")[0] for key in keys_of(old) - keys_of(new)}
    assert {key for key in lost if not key.startswith(excused)} == set()


def test_json_of_another_schema_is_refused(tmp_path):
    status, printed = run_module("parity", "report", DATA / "replay.json", "--html", tmp_path / "all.html")
    assert (status, list(tmp_path.iterdir())) == (2, []), printed


def test_bad_input_exits_2(tmp_path):
    status, printed = run_module("parity", "check", "--kernels", tmp_path / "absent.toml")
    assert status == 2
    assert "absent.toml" in printed
