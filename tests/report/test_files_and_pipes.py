import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import parse

import pytest
from rich.text import Text

from parity.cli.shared import show
from parity.errors import ParityError
from parity.locate import FIXTURES
from parity.report.documents import read_document
from parity.report.outputs import Outputs
from tests.report.pages import parse_html, parse_markdown, rows_of, text_of

SMALL = ("--isa", "scalar", "-k", "quant_q8_1_ref")
EVERY_FILE = ("--json", "r.json", "--junit", "r.xml", "--markdown", "r.md", "--html", "r.html")


def read_page(name):
    return parse_html(Path(name).read_text(encoding="utf-8"))


@pytest.mark.parametrize("command", [("check", *SMALL), ("replay", "--isa", "scalar")])
def test_a_missing_required_build_fails_in_every_file(cli, command):
    status, out, _ = cli(*command, "--require", "neon", *EVERY_FILE)
    assert (status, json.loads(Path("r.json").read_text())["command"]) == (2, command[0])
    assert [it.get("type") for it in parse("r.xml").iter("failure")] == ["missing-build"]
    for text in (out, text_of(parse_markdown(Path("r.md").read_text())), text_of(read_page("r.html"))):
        assert "INCOMPLETE" in text
        assert "required but not run: neon" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("check", "--html", "no/folder.html"), "cannot write no/folder.html"),
        (("replay", "--junit", "."), "it is a folder"),
        (("atlas", "--markdown", "kept/x"), "cannot write kept/x"),
        (("bench", "--json", "same", "--html", "./same"), "--json names it too"),
        (("check", "kept", "--json", "kept"), "also an input"),
        (("check", "--lib", "mine=kept", "--html", "kept"), "also an input"),
        (("diff", "kept", "b", "--json", "kept"), "also an input"),
        (("dump", "--llama", "x", "-o", "out", "--json", "out"), "-o names it too"),
        (("trace", "m", "--llama", "x", "-o", "t", "--json", "no/t.json"), "cannot write no/t.json"),
        (("report", "kept", "--html", "kept"), "also an input"),
    ],
)
def test_a_bad_report_path_is_refused_before_the_run(cli, arguments, message):
    Path("kept").write_text("precious")
    status, out, errors = cli(*arguments)
    assert (status, out) == (2, "")
    assert message in errors
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"kept": "precious"}


def test_a_failed_run_leaves_the_last_report(cli, make_report):
    Outputs(html=Path("r.html")).write_report(make_report())
    earlier = Path("r.html").read_text()
    assert cli("check", "--isa", "no-such", "--html", "r.html", "--json", os.devnull, "--junit", os.devnull)[0] == 2
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"r.html": earlier}


def test_one_file_that_fails_late_does_not_cost_the_others(make_report, tmp_path):
    (tmp_path / "gone").mkdir()
    outputs = Outputs(json=tmp_path / "gone" / "r.json", junit=tmp_path / "r.xml")
    (tmp_path / "gone").rmdir()
    with pytest.raises(ParityError, match="cannot write"):
        outputs.write_report(make_report())
    assert parse(tmp_path / "r.xml").getroot().get("failures") == "3"


def test_a_report_sent_to_stdout_joins_what_is_there(make_report, capfd):
    os.write(1, b"earlier\n")
    Outputs(markdown=Path("/dev/stdout")).write_report(make_report())
    assert capfd.readouterr().out.startswith("earlier\n## parity check: FAIL")


def test_a_closed_pipe_changes_neither_the_files_nor_the_status(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "parity", "check", *SMALL, "--json", tmp_path / "r.json"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")
    assert json.loads((tmp_path / "r.json").read_text())["ok"]


@pytest.mark.parametrize(
    ("terminal", "no_color", "expected"),
    [(True, "", "\x1b[31m\\xb1\x1b[0m"), (True, "1", "\\xb1"), (False, "", "\\xb1")],
)
def test_colour_is_only_for_a_terminal_that_wants_it(monkeypatch, terminal, no_color, expected):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    reader, writer = os.openpty() if terminal else os.pipe()
    with os.fdopen(writer, "w", encoding="ascii") as stdout, os.fdopen(reader, "rb", buffering=0) as screen:
        monkeypatch.setattr(sys, "stdout", stdout)
        show(Text("±", "red"))
        assert screen.readline().decode().strip() == expected


def test_json_reads_back_as_the_same_results(make_report, make_replay, tmp_path):
    for report in (make_report("caf\udce9\x00"), make_replay("caf\udce9\x00")):
        Outputs(tmp_path / "r.json", *(tmp_path / name for name in "abc")).write_report(report)
        assert read_document(tmp_path / "r.json") == report


def test_report_joins_the_json_of_several_commands(cli, make_replay):
    bench = ("--isa", "scalar", "-k", "gemm_nt_q8_0", "--shapes", "16x64", "--tokens", "1,2", "--rounds", "1")
    assert cli("bench", *bench, "--json", "bench.json", "--html", "bench.html")[0] == 0
    assert cli("atlas", "-k", "quantize and q8_1", "--json", "atlas.json")[0] == 0
    Outputs(Path("<b>.json")).write_report(make_replay())
    assert cli("report", "<b>.json", "atlas.json", "bench.json", "--html", "all.html") == (0, "", "")
    replay, atlas, bench = read_page("all.html").iter("section")
    assert text_of(replay.find("h1")).split() == ["parity", "replay", "FAIL", "<b>.json"]
    assert rows_of(atlas.find(".//tbody"))[0][:11] == ["Q8_1", *"AABBBBBBCC"]
    assert rows_of(bench.find(".//table")) == rows_of(read_page("bench.html").find(".//table"))
    rates = [it["ours"]["rate"] for it in json.loads(Path("bench.json").read_text())["results"]]
    widths = [float(it.get("width")) for it in bench.iterfind(".//rect[@class='ours']")]
    assert widths == pytest.approx([rate * max(widths) / max(rates) for rate in rates], abs=0.2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"GGUF\x03\xff\x00", "is not JSON"),
        pytest.param(b"[" * 100_000, "is not JSON", id="deep"),
        (b'{"schema": 1, "command": "check", "seed": NaN}', "is not JSON"),
        (b"[]", "nothing that the page can show"),
        (b'{"schema": 1, "command": ["diff"]}', "nothing that the page can show"),
        (b'{"schema": 2, "command": "check"}', "has schema 2"),
        (b'{"schema": 1, "command": "check", "builds": [], "results": [{"kernel": 1}]}', "results[0].kernel"),
    ],
)
def test_report_refuses_other_files(cli, content, message):
    Path("in.json").write_bytes(content)
    status, _, errors = cli("report", "in.json", "--html", "out.html")
    assert (status, Path("out.html").exists()) == (2, False)
    assert message in errors


def test_report_refuses_a_chain_of_no_build(cli, make_replay):
    Outputs(Path("in.json")).write_report(replace(make_replay(), builds=()))
    status, _, errors = cli("report", "in.json", "--html", "out.html")
    assert (status, "contradicts itself" in errors) == (2, True)


def test_a_diff_of_dumps_names_each_compiler_once(cli):
    status, out, _ = cli("diff", FIXTURES / "dumps.gguf", FIXTURES / "dumps.gguf")
    x86, arm, last = out.splitlines()
    assert (status, last.split()[0]) == (0, "SAME")
    assert "x64, sse42, " in x86
    assert "neon" in arm
