"""A file of known failures passes what it lists, and nothing else."""

import pytest

import parity
from parity.errors import ParityError
from parity.judge.known_failures import known_failures_text, read_known_failures, with_known_failures
from parity.judge.result import BuildStatus, Report, Result
from parity.report.junit import report_junit
from tests.backends.conftest import patch
from tests.cli import run_parity

SELECT = "(soft_max and not ext or rms_norm) and (length or real)"
SOFT_MAX = "soft_max and not ext and length"
CASES = ("F32 [37, 5], permuted", "F32 [37, 5], in place")


def failing(*cases, kernel="ROLL", verdict="wrong"):
    return Result(kernel, "cpu", "native", verdict, failed_cases=dict.fromkeys(cases, verdict))


def judged(path, *results, is_whole=True):
    report = Report(results, (BuildStatus("cpu", "native"),))
    return with_known_failures(report, read_known_failures(path), is_whole)


@pytest.fixture
def known(tmp_path):
    (path := tmp_path / "known.txt").write_text(known_failures_text([failing(*CASES)]))
    return path


def test_only_the_listed_cases_pass(known):
    report = judged(known, failing(*CASES))
    assert (report.exit_status, report.no_longer_failing) == (0, ())
    assert "<failure" not in report_junit(report)
    for new in (failing(*CASES, "F16"), failing(*CASES, verdict="crashed"), failing(*CASES, kernel="PAD"), failing()):
        assert judged(known, new).exit_status == 1


def test_entries_that_did_not_fail_are_reported(known):
    report = judged(known, failing(CASES[0]))
    assert (report.exit_status, report.no_longer_failing) == (0, (f"ROLL | wrong | {CASES[1]}",))
    another = failing(kernel="PAD", verdict="exact")
    assert len(judged(known, another).no_longer_failing) == len(CASES)
    assert not judged(known, another, is_whole=False).no_longer_failing


def test_a_file_as_editors_save_it(known):
    entries, text = read_known_failures(known), known.read_text()
    edited = text.replace(" | ", "\t|   ").replace("permuted", "permuted  # fixed upstream").replace("\n", " \r\n\r\n")
    known.write_bytes(edited.encode("utf-8-sig"))
    assert read_known_failures(known) == entries
    for content in (text.encode("utf-16"), b"ROLL", b"ROLL | wrong |", b"ROLL | rounding | F32"):
        known.write_bytes(content)
        with pytest.raises(ParityError):
            read_known_failures(known)


def test_from_writing_the_file_to_a_new_failure(packaged, sabotaged, tmp_path):
    library, known = sabotaged(packaged, "ggml_compute_forward_soft_max"), tmp_path / "known.txt"
    check = ["check", "--lib", library, "-k", SELECT, "--accept", "rounding"]
    assert run_parity(*check, "--write-known-failures", known).status == 1
    assert run_parity(*check, "--known-failures", known).status == 0
    compare = ["compare", "-k", SELECT, "--known-failures", known]
    assert run_parity(*compare, library, library).status == 0
    fixed = run_parity(*compare, library, packaged.cpu_library)
    assert (fixed.status, len(fixed.json["no_longer_failing"])) == (0, len(read_known_failures(known)))

    known.write_text(annotated := known.read_text() + "# reported upstream\n")
    assert run_parity(*check, "--write-known-failures", known).status == 2
    assert known.read_text() == annotated
    patch(library, lambda name: name.startswith("ggml_compute_forward_rms_norm"))
    assert run_parity(*compare, packaged.cpu_library, library).status == 1


def test_a_known_case_does_not_hide_the_later_ones(packaged, sabotaged, tmp_path):
    library, known = sabotaged(packaged, "ggml_compute_forward_soft_max"), tmp_path / "known.txt"
    (first_only,) = parity.check(lib=library, select=SOFT_MAX).results
    known.write_text(known_failures_text([first_only]))
    report = parity.check(lib=library, select=SOFT_MAX, known_failures=known)
    assert (report.exit_status, report.results[0].known_cases) == (1, tuple(first_only.failed_cases))


def test_a_change_may_list_the_failures_that_it_adds(packaged, sabotaged, tmp_path):
    library, known = sabotaged(packaged, "ggml_compute_forward_roll"), tmp_path / "known.txt"
    assert run_parity("check", "--lib", library, "-k", "ROLL", "--write-known-failures", known).status == 1
    compared = run_parity("compare", packaged.cpu_library, library, "-k", "ROLL", "--known-failures", known)
    assert (compared.status, [change["lost"] for change in compared.json["changes"]]) == (0, [[]])
