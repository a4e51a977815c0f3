"""The pages that say what the commands take and give, held to the commands."""

import re
from dataclasses import replace
from pathlib import Path

from typer.main import get_command

from parity.cli import app
from parity.jobs.atlas import atlas_of
from parity.locate import ROOT
from parity.report.as_json import report_json
from parity.report.atlas_views import atlas_markdown
from parity.report.html import Section, html_page
from parity.selection import Selection
from tests.report.pages import outline, parse_html, parse_markdown


def commands_page():
    """By heading."""
    parts = re.split(r"^##+ (.*)\n", (ROOT / "docs" / "commands.md").read_text(), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def first_column(text):
    return " ".join(re.findall(r"^\| (.*?) \|", text, re.MULTILINE))


def test_the_committed_atlas_is_what_the_command_writes(cli):
    assert cli("atlas", "--markdown", "atlas.md")[0] == 0
    assert Path("atlas.md").read_text() == (ROOT / "docs" / "atlas.md").read_text(), "run `make atlas`"


def test_a_dumps_names_stay_text_in_the_atlas():
    atlas = atlas_of(selection=Selection("quantize and q8_1"))

    def outlines(text):
        builds = tuple(replace(it, compiler=text, commit=text) for it in atlas.fingerprints)
        named = replace(atlas, fingerprints=builds, failures=(text,))
        return outline(parse_markdown(atlas_markdown(named))), outline(parse_html(html_page([Section(named)])))

    assert outlines("<b>|`*x*\n```\n# y") == outlines("x")


def test_every_command_and_option_is_documented():
    page, commands = commands_page(), get_command(app).commands
    assert {heading for heading in page if heading.startswith("`parity ")} == {f"`parity {it}`" for it in commands}
    for name, command in commands.items():
        documented = re.findall(r"`(-[-a-z]+)", first_column(page[f"`parity {name}`"]))
        assert sorted(documented) == sorted(it for option in command.params for it in option.opts if it[0] == "-"), name


def test_every_make_target_is_documented():
    targets = re.search(r"^\.PHONY:(.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1].split()
    assert sorted(re.findall(r"`([-a-z]+)`", first_column(commands_page()["Make targets"]))) == sorted(targets)


def test_every_json_key_of_check_is_documented(make_report):
    document = report_json(make_report())
    result = next(it for it in document["results"] if it["first"])
    parts = (document, result, result["first"], document["builds"][0], document["fingerprints"]["x64"])
    keys = {key for part in (*parts, document["coverage"], document["coverage"]["types"][0]) for key in part}
    assert keys <= set(re.findall(r"`(\w+)`", commands_page()["JSON"]))
