"""The manual, held to the code."""

import re
from dataclasses import replace

import pytest

from parity.docs_maker import PAGES, page_path, page_text
from parity.jobs.atlas import atlas_of
from parity.locate import ROOT
from parity.report.as_json import report_json
from parity.report.atlas_views import atlas_markdown
from parity.report.html import Section, html_page
from parity.selection import Selection
from tests.report.pages import outline, parse_html, parse_markdown


def first_column(text):
    return re.findall(r"`([-\w]+)`", " ".join(re.findall(r"^\| (.*?) \|", text, re.MULTILINE)))


@pytest.mark.parametrize("name", PAGES)
def test_the_reference_is_current(name):
    assert page_path(ROOT, name).read_text() == page_text(name), "run `make docs`"


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def test_every_link_leads_somewhere():
    broken = []
    for page in (*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md"), ROOT / "fixtures" / "README.md"):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken, "\n".join(broken)


def test_a_dumps_names_stay_text_in_the_atlas():
    atlas = atlas_of(selection=Selection("quantize and q8_1"))

    def outlines(text):
        builds = tuple(replace(it, compiler=text, commit=text) for it in atlas.fingerprints)
        named = replace(atlas, fingerprints=builds, failures=(text,))
        return outline(parse_markdown(atlas_markdown(named))), outline(parse_html(html_page([Section(named)])))

    assert outlines("<b>|`*x*\n```\n# y") == outlines("x")


def test_every_make_target_is_documented():
    targets = re.search(r"^\.PHONY:(.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1].split()
    assert sorted(first_column(page_text("commands").partition("## Make targets")[2])) == sorted(targets)


def test_every_key_that_check_writes_is_documented(make_report):
    document = report_json(make_report())
    result = next(result for result in document["results"] if result["first"])
    parts = (document, result, result["first"], document["builds"][0], document["fingerprints"]["x64"])
    keys = {key for part in (*parts, document["coverage"], document["coverage"]["types"][0]) for key in part}
    assert keys <= set(re.findall(r"`(\w+)`", page_text("json").partition("## `audit`")[0]))
