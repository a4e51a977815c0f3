import re
from dataclasses import replace
from xml.etree.ElementTree import fromstring

import pytest
from hypothesis import example, given, settings, strategies

from parity.jobs.replay.results import Gap, Place
from parity.judge.result import Result
from parity.report import charts
from parity.report.fitting import fitted
from parity.report.html import Section, html_page
from parity.report.junit import report_junit
from parity.report.markdown import report_markdown
from parity.report.replay_views import render_replay
from parity.report.terminal import render
from parity.report.wording import one_line, printable
from tests.report.pages import outline, parse_html, parse_markdown, rows_of, text_of

AWKWARD = [
    "<script>alert(1)</script><img src=x onerror=y>",
    '" onload="x\' &amp; ]]> <!--',
    "a|b\\|c `d` ``` **e** [f](http://g) @h ~~i~~ </details>",
    "[bold red]x[/] :smile: {{ 7 * 7 }}",
    "\x1b[2J\x00\x07\r\x9b\u202e\ufffe",
    "x\nPASS\n```\n# y",
    "caf\udce9 模型",
    " `",
]


def page_of(*documents):
    return parse_html(html_page([Section(it) for it in documents]))


def junit_of(report):
    return fromstring(report_junit(report).encode())


@settings(max_examples=10)
@given(strategies.lists(strategies.sampled_from([*AWKWARD, *"`|\\<&\n "]), min_size=2, max_size=4).map("".join))
@example("".join(AWKWARD))
def test_names_stay_text_in_every_view(make_report, make_replay, name):
    name = f"{name}!"
    for make, in_terminal in ((make_report, render), (make_replay, render_replay)):
        report, harmless = make(name), make("x")
        for view in (page_of, junit_of, lambda it: parse_markdown(report_markdown(it))):
            assert outline(view(report)) == outline(view(harmless))
        page, markdown = page_of(report), parse_markdown(report_markdown(report))
        assert printable(name) in text_of(page)
        assert one_line(name) in [it.get("name") for it in junit_of(report).iter("testcase")]
        assert one_line(name) in [text_of(it) for it in markdown.iterfind(".//td/code")]
        shown = fitted(in_terminal(report, verbose=True), 10_000).plain
        assert one_line(name) in shown
        assert not re.search("^PASS", f"{shown}\n{fitted(in_terminal(report), 40).plain}", re.MULTILINE)
        for text in (shown, text_of(page), text_of(markdown)):
            assert text.replace("\n", "").isprintable()


def test_only_what_cannot_be_shown_is_spelt_out():
    assert one_line("模型 é\x1b\n\udce9\u202e") == r"模型 é\x1b\n\udce9\u202e"


def test_every_view_says_how_each_build_ran(make_report):
    report = make_report()
    shown = render(report).plain
    passing = render(replace(report, accept=("rounding",))).plain
    assert re.search(r"native: x; .*qemu: neon; modelled: amx", passing)
    assert re.search(r"skipped +avx512", passing)
    assert "rounding  x  x, neon (qemu), amx (modelled)" in shown
    suites = [it.get("name").removeprefix("parity.check.") for it in junit_of(report)]
    assert suites[:4] == ["x", "neon (qemu)", "amx (modelled)", "avx512 (skipped)"]
    grid = rows_of(parse_markdown(report_markdown(report)).findall("table")[1])
    assert grid == [["kernel", *suites[:4]], ["x", "rounding", "rounding", "rounding", "skipped"]]
    grid = rows_of(page_of(report).find(".//table"))
    assert [row[2:6] for row in grid] == [
        ["xnative", "neonqemu", "amxmodelled", "avx512skipped"],
        ["exact", "exact", "exact", "skipped"],
        ["rounding", "rounding", "rounding", "skipped"],
    ]


def failed_tests(report):
    root = junit_of(report)
    names = [it.get("name") for it in root.iter("testcase") if it.find("failure") is not None]
    assert int(root.get("failures")) == len(names)
    assert bool(names) == (report.exit_status != 0)
    return names


def test_junit_fails_just_when_the_command_does(make_report):
    report = make_report()
    accepted = replace(report, accept=("rounding",))
    assert failed_tests(report) == ["x"] * 3
    assert failed_tests(accepted) == []
    assert junit_of(accepted).get("skipped") is None
    assert sum(int(suite.get("skipped")) for suite in junit_of(accepted)) == 2
    assert failed_tests(replace(accepted, require=("neon", "avx512"))) == ["required build avx512"]
    assert failed_tests(replace(report, results=())) == ["something was checked"]


def test_junit_of_a_replay_has_the_chain(make_replay):
    replay = make_replay()
    accepted, (chain,) = replace(replay, accept=("rounding",)), replay.chains
    with_gap = replace(chain, unsupplied=(Gap("GELU", 1, Place(0, "gelu", "GELU", 0)),), broken="no GELU")
    assert "logits, chained" in failed_tests(replay)
    assert failed_tests(accepted) == []
    assert failed_tests(replace(accepted, chains=(replace(chain, guilty=()),))) == ["logits, chained"]
    assert "logits, chained" in failed_tests(replace(accepted, chains=(with_gap,), accept=("rounding", "skipped")))
    excused = replace(replay, chains=(with_gap,), accept=("rounding", "skipped"), filtered=True)
    assert failed_tests(excused) == []
    assert junit_of(excused).find(".//*[@name='logits, chained']/skipped").get("message") == "not proved: no GELU"


def test_the_page_is_self_contained_and_its_links_lead_somewhere(make_report, make_replay):
    page = page_of(make_report(), make_replay())
    links = {it.get("href") for it in page.iter() if "href" in it.attrib}
    assert links == {f"#{it.get('id')}" for it in page.iterfind(".//*[@id]")} == {"#s1", "#s2", "#s1-1", "#s2-1"}
    assert not {"script", "link", "img"} & {it.tag for it in page.iter()}
    assert not re.search(r"url\(|@import", text_of(page.find(".//style")))


def test_the_charts_show_the_results(make_replay):
    page = page_of(make_replay())
    assert page.find(".//svg[@class='map']/path").get("d") == "M1 0h2v1h-2zM0 1h1v1h-1zM3 1h1v1h-1z"
    bars = page.findall(".//svg[@class='histogram']/rect")
    assert [text_of(it) for it in bars] == ["1 ulp: 3 values", "4 to 7 ulp: 1 value"]
    assert float(bars[0].get("height")) > float(bars[1].get("height")) > 0
    chart = page.find(".//svg[@class='layers']")
    heights = {text_of(it): it.get("y") for it in chart.findall("text[@text-anchor='end']")}
    assert [it.get("cy") for it in chart.iter("circle")] == [heights[it] for it in ("0", "1e-7", "1e-3", "not finite")]


@pytest.mark.parametrize(("buckets", "labels"), [(2, "±0 1 2 4 8 16 32 64"), (33, "1 16 256 4k 64k 1M 16M 256M")])
def test_the_histograms_axis(buckets, labels):
    assert [bar.label for bar in charts.ulp_bars([1] * buckets) if bar.label] == labels.split()


def test_failures_are_not_lost_among_many_kernels(make_report):
    report = make_report()
    exact = tuple(Result(f"k{number}", "neon", "qemu", "exact") for number in range(100))
    page = page_of(replace(report, results=exact + report.results))
    shown, folded = map(rows_of, page.iter("table"))
    assert ([row[0] for row in shown], len(folded)) == (["kernel", "x"], 102)


def test_a_summary_stays_within_githubs_limit(make_report):
    report = make_report("x" * 300)
    results = tuple(replace(report.failures[0], kernel=f"k{number}") for number in range(1000))
    summary = report_markdown(replace(report, results=results))
    assert len(summary) < 1 << 20
    assert "And 950 more" in summary
