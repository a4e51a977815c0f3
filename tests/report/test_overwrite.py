"""No output of any command replaces a file that is not an earlier output of its own kind."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import parity
from parity.cli import COMMANDS
from parity.errors import ParityError
from parity.files import whole_or_nothing
from parity.fixtures_maker.__main__ import FILES, make_fixtures
from parity.inputs.gguf_writer import GgufOutput
from parity.locate import FIXTURES, ROOT
from parity.overwrite import CHECKSUM_LINE, Output, check_outputs
from parity.reference.dump import DUMP
from parity.report.outputs import KINDS, Outputs
from parity.trace import file as trace_file
from parity.trace.file import TRACE
from parity.trace.record import record_trace

RELEASED = ROOT / "tests" / "release" / "data"
SMALL = ("--isa", "scalar", "-k", "quant_q8_1_ref")
REPORTS = ("--json", "--junit", "--markdown", "--html")
# The inputs need not exist, since the outputs are refused before anything is read.
OUTPUT_OPTIONS = [
    *(("check", option) for option in REPORTS),
    *(("replay", option) for option in REPORTS),
    *(("atlas", option) for option in ("--json", "--markdown", "--html")),
    *(("audit", "trace", "arrays", option) for option in ("--json", "--html")),
    *(("bench", option) for option in ("--json", "--html")),
    *(("compare", "base", "changed", option) for option in ("--json", "--markdown")),
    ("diff", "a", "b", "--json"),
    ("dump", "-o"),
    ("dump", "--extend", "old", "-o"),
    ("dump", "-o", "new", "--json"),
    ("trace", "model", "--prompt", "x", "-o"),
    ("trace", "model", "--prompt", "x", "-o", "new", "--json"),
    ("init", "lib.so", "-o"),
    ("init", "lib.so", "--force", "-o"),
    ("init", "lib.so", "--json"),
    ("report", "a.json", "--html"),
]
OTHER_FILES = {
    "model": (RELEASED / "model.gguf").read_bytes(),
    "library": b"\x7fELF\x02\x01\x01" + bytes(64),
    "json": b'{"schema": 1, "command": "deploy", "ok": true}',
    "junit": b'<?xml version="1.0" encoding="utf-8"?>\n<testsuites name="pytest tests"></testsuites>',
    "markdown": b"## parity check: my notes\n\nOn parity.\n",
    "html": b"<!doctype html>\n<title>parity check</title>",
    "manifest": (RELEASED / "faulty.toml").read_bytes(),
    "blank": b"\n",
}


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def refused(cli):
    """Runs a command that must exit 2 over `path`, before any work, and change no file."""

    def run(*arguments, path):
        before = contents()
        status, out, errors = cli(*arguments)
        assert (status, out, contents()) == (2, "", before)
        assert f" {path} for -" in errors

    return run


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    """A manifest whose one kernel is wrong, beside its library."""
    folder = tmp_path_factory.mktemp("faulty")
    (folder / "mine.c").write_text("void vec_add(float *out, const float *x, const float *y, int k) { out[0] = 1; }")
    subprocess.run(["cc", "-g", "-shared", "-fPIC", "mine.c", "-o", "libmine.so"], cwd=folder, check=True)
    (folder / "mine.toml").write_text('[builds]\nmine = "libmine.so"\n[add]\nvec_add = { args = "out, x, y, k" }\n')
    return folder / "mine.toml"


@pytest.mark.parametrize("command", OUTPUT_OPTIONS, ids=" ".join)
def test_no_option_replaces_another_file(refused, command):
    for name, content in OTHER_FILES.items():
        Path(name).write_bytes(content)
        refused(*command, name, path=name)


def test_no_output_replaces_one_of_another_kind(cli, refused):
    own = {"--json": "json", "--junit": "junit", "--markdown": "markdown", "--html": "html"}
    assert cli("check", *SMALL, *(word for pair in own.items() for word in pair))[0] == 0
    own |= {name: shutil.copy(RELEASED / f"{name}.gguf", name) for name in ("dump", "trace")}
    commands = {option: ("check", option) for option in REPORTS}
    commands |= {"dump": ("dump", "-o"), "trace": ("trace", "model", "--prompt", "x", "-o")}
    for kind, command in commands.items():
        for path in set(own.values()) - {own[kind]}:
            refused(*command, path, path=path)


def test_a_script_can_write_its_reports_twice(cli):
    for option in REPORTS:
        Path(option.strip("-")).touch()
    for seed in (1, 2):
        files = (word for option in REPORTS for word in (option, option.strip("-")))
        assert cli("check", *SMALL, "--seed", seed, *files)[0] == 0
        assert json.loads(Path("json").read_text())["seed"] == seed
        assert cli("report", "json", "--html", "html")[0] == 0


def test_the_outputs_of_an_earlier_release_are_recognised(make_report, tmp_path):
    earlier = [(RELEASED / name, DUMP if name == "dump.gguf" else TRACE) for name in ("dump.gguf", "trace.gguf")]
    earlier += [(RELEASED / f"{name}.json", KINDS["json"]) for name in ("atlas", "bench", "check", "diff-dumps")]
    earlier += [(ROOT / "docs" / "reference" / "atlas.md", KINDS["markdown"])]
    assert all(kind.recognises(path) for path, kind in earlier)
    summary = tmp_path / "summary.md"
    Outputs(markdown=summary).write_report(make_report())
    summary.write_bytes(CHECKSUM_LINE.sub(b"", summary.read_bytes()))
    Outputs(markdown=summary).write_report(make_report())
    assert CHECKSUM_LINE.search(summary.read_bytes())


@pytest.mark.parametrize("command", [*sorted(set(COMMANDS) - {"report"}), "bench-model"])
def test_the_json_of_every_command_is_recognised(command, tmp_path):
    Outputs(tmp_path / "r.json").write(command, {"ok": True})
    assert KINDS["json"].recognises(tmp_path / "r.json")


def test_an_edited_summary_is_kept(refused, make_report):
    Outputs(markdown=Path("r.md")).write_report(make_report())
    written = Path("r.md").read_text()
    for edited in (written + "My notes.\n", written.replace("Not exact", "Known failures")):
        Path("r.md").write_text(edited)
        refused("check", "--markdown", "r.md", path="r.md")


@pytest.mark.parametrize("view", ["json", "junit", "html"])
def test_a_report_with_notes_after_it_is_kept(refused, make_report, view):
    for _ in range(2):  # the second replaces the first
        Outputs(**{view: Path("report")}).write_report(make_report())
    Path("report").write_text(Path("report").read_text() + "My notes.\n")
    refused("check", f"--{view}", "report", path="report")


def test_a_json_report_with_another_key_is_kept(refused, make_report):
    Outputs(Path("r.json")).write_report(make_report())
    Path("r.json").write_text(json.dumps(json.loads(Path("r.json").read_text()) | {"notes": "mine"}))
    refused("check", "--json", "r.json", path="r.json")


@pytest.mark.parametrize(("key", "is_ours"), [("parity.index", True), ("general.description", False)])
def test_a_trace_with_the_users_metadata_is_theirs(tmp_path, key, is_ours):
    with GgufOutput(tmp_path / "t.gguf", trace_file.ARCHITECTURE) as file:
        file.metadata[key] = "text"
    assert trace_file.TRACE.recognises(tmp_path / "t.gguf") == is_ours


def test_a_trace_with_notes_after_it_is_the_users(tmp_path):
    (tmp_path / "t.gguf").write_bytes((FIXTURES / "trace.gguf").read_bytes() + b"My notes.")
    assert trace_file.TRACE.recognises(FIXTURES / "trace.gguf")
    assert not trace_file.TRACE.recognises(tmp_path / "t.gguf")


def test_force_replaces_a_draft_until_it_is_edited(cli, refused, faulty):
    init = ("init", faulty.with_name("libmine.so"), "-o", "k.toml")
    Path("k.toml").touch()
    assert [cli(*init)[0], cli(*init)[0], cli(*init, "--force")[0]] == [0, 2, 0]
    Path("k.toml").write_text(Path("k.toml").read_text().replace("[builds]", "strict = true\n[builds]"))
    refused(*init, "--force", path="k.toml")


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_is_the_file_that_it_leads_to(refused, link):
    Path("model").write_bytes(OTHER_FILES["model"])
    Path("empty").touch()
    link("model", "to-model")
    link("empty", "to-empty")
    refused("check", "--json", "to-model", path="to-model")
    refused("check", "--kernels", "empty", "--json", "to-empty", path="to-empty")
    refused("check", "--json", "empty", "--html", "to-empty", path="to-empty")


def test_a_read_only_report_is_kept_even_from_root(refused):
    Path(shutil.copy(RELEASED / "check.json", "r.json")).chmod(0o444)
    refused("check", "--json", "r.json", path="r.json")


def test_a_socket_and_a_loop_of_links_are_refused(refused):
    Path("loop").symlink_to("loop")
    refused("check", "--json", "loop", path="loop")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
        refused("check", "--json", "socket", path="socket")


@pytest.mark.parametrize("command", ["audit", "diff"])
@pytest.mark.parametrize("path", ["arrays/0/l_out-0.npy", "arrays/0/empty.npy", "arrays/new.safetensors"])
def test_no_report_takes_the_place_of_an_array(refused, command, path):
    Path("arrays/0").mkdir(parents=True)
    np.save("arrays/0/l_out-0.npy", np.ones(3))
    Path("arrays/0/empty.npy").touch()
    refused(command, FIXTURES / "trace.gguf", "arrays", "--json", path, path=path)


def test_a_huge_file_is_not_read(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(1 << 40)
    for kind in (*KINDS.values(), DUMP, TRACE):
        with pytest.raises(ParityError):
            check_outputs([Output("-o", tmp_path / "huge", kind)])


def test_a_file_that_appears_during_the_run_is_kept(make_report, tmp_path):
    outputs = Outputs(tmp_path / "r.json")
    (tmp_path / "r.json").write_text("mine")
    with pytest.raises(ParityError):
        outputs.write_report(make_report())
    assert (tmp_path / "r.json").read_text() == "mine"


def test_a_file_that_appears_while_a_trace_is_recorded_is_kept(pinned_llama, tmp_path):
    output = tmp_path / "t.gguf"
    with pytest.raises(ParityError):
        record_trace(FIXTURES / "model.gguf", pinned_llama, [1], output, progress=lambda *_: output.write_text("mine"))
    assert output.read_text() == "mine"


def test_pipes_devices_and_logs_take_reports(tmp_path):
    (log := tmp_path / "log").write_text("earlier\n")
    reader, writer = os.pipe()
    reports = ["--json", f"/dev/fd/{writer}", "--junit", os.devnull, "--html", os.devnull, "--markdown", "/dev/stderr"]
    with log.open("a") as errors, os.fdopen(reader) as pipe:
        command = [sys.executable, "-m", "parity", "check", *SMALL, *reports]
        subprocess.run(command, stderr=errors, pass_fds=[writer], check=True)
        os.close(writer)
        assert json.load(pipe)["ok"]
    assert log.read_text().startswith("earlier\n## parity check: PASS")


def test_reproducers_replace_only_unedited_reproducers(cli, refused, faulty):
    command, saved = ("check", "--kernels", faulty, "--reproducers", "saved"), Path("saved/vec_add.mine.c")
    assert [cli(*command)[0], cli(*command)[0]] == [1, 1]
    for content in (saved.read_text().replace("#include <math.h>", "#include <assert.h>"), "int main;"):
        saved.write_text(content)
        refused(*command, path=saved)
    with pytest.raises(ParityError, match="--reproducers"):
        parity.check(kernels=faulty, reproducers="saved")
    refused(*command[:-1], saved, path=saved)


def test_the_fixtures_maker_replaces_only_fixtures(tmp_path):
    assert all(kind.recognises(FIXTURES / name) for name, kind in FILES.items())
    shutil.copy(RELEASED / "model.gguf", tmp_path)
    with pytest.raises(ParityError, match=r"model\.gguf for -o"):
        make_fixtures(Path("no-llama"), tmp_path)


def test_a_dump_can_be_recorded_again_and_extended_in_place(cli, pinned_llama):
    dump = ("dump", "--llama", pinned_llama, "--builds", "x64", "-o", "d.gguf", "--json", "d.json")
    assert [cli(*dump, "-k", "silu")[0], cli(*dump, "-k", "silu")[0]] == [0, 0]
    assert cli(*dump, "--extend", "d.gguf", "-k", "rms_norm")[0] == 0
    assert {"silu", "rms_norm"} <= {op.split()[0] for op in json.loads(Path("d.json").read_text())["ops"]}


@pytest.mark.parametrize("name", ["missing/../notes.txt", "link"])
def test_a_path_through_a_missing_folder_reaches_no_file(tmp_path, name):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to("missing/../notes.txt")
    with pytest.raises(ParityError):
        Outputs(tmp_path / name)
    with pytest.raises(ParityError), whole_or_nothing(tmp_path / name):
        pass
    assert (tmp_path / "notes.txt").read_text() == "mine"
