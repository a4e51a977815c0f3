import json
import shutil
from types import SimpleNamespace

import pytest
from typer import Typer
from typer.testing import CliRunner

from parity.cli.compare import compare
from parity.errors import ParityError
from parity.jobs.base_cache import Checked, cached_check
from parity.jobs.compare import compare_builds
from parity.jobs.request import Request
from parity.reference.llama import find_llama
from parity.report.compare_views import comparison_markdown
from tests.backends.conftest import copied, patch

SELECT = "(soft_max and not ext or rms_norm) and (length or real)"


def test_a_broken_op_fails_and_the_others_are_unchanged(packaged, sabotaged, tmp_path):
    app, summary, document = Typer(), tmp_path / "summary.md", tmp_path / "compare.json"
    app.command()(compare)
    changed = sabotaged(packaged, "ggml_compute_forward_soft_max")
    words = [packaged.cpu_library, changed, "-k", SELECT, "--markdown", summary, "--json", document]
    run = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert run.exit_code == 1
    assert "1 of 2 kernels changed; 1 of those wrong" in run.output
    assert "| `soft_max F32` | 1 of 1 run | exact | wrong | NO | `real` |" in summary.read_text()
    assert "manifest" not in summary.read_text()
    assert json.loads(document.read_text())["unchanged"] == ["rms_norm F32"]


@pytest.mark.parametrize("same_bits", [False, True])
def test_other_bits_that_are_right_pass_unless_the_same_are_asked_for(pinned_llama, haswell, same_bits):
    x64 = find_llama(pinned_llama).builds["x64"].cpu_library
    comparison = compare_builds(x64, haswell.cpu_library, Request(select="dot_q4_0 and real"), same_bits=same_bits)
    assert [(it.kernel, it.changed, it.is_wrong) for it in comparison.changes] == [
        ("ggml_vec_dot_q4_0_q8_0", ("real",), False)
    ]
    assert comparison.ok != same_bits


def test_a_fault_that_the_base_has_too_is_no_pass(packaged, sabotaged):
    library = sabotaged(packaged, "ggml_compute_forward_soft_max")
    comparison = compare_builds(library, library, Request(select=SELECT))
    assert (comparison.exit_status, comparison.changes, comparison.wrong_in_both) == (2, (), ("soft_max F32",))


def test_a_broken_op_does_not_change_those_that_it_follows(packaged, sabotaged):
    changed = sabotaged(packaged, "ggml_compute_forward_rope")
    comparison = compare_builds(packaged.cpu_library, changed, Request(select="rms_norm and fused"))
    assert (comparison.changes, comparison.unchanged) == ((), ("rms_norm F32",))


def test_a_new_export_is_named(packaged, fork):
    comparison = compare_builds(packaged.cpu_library, fork, Request(select="rms_norm and real"))
    assert comparison.new_exports == ("ggml_vec_dot_ow_1_q8_1",)
    assert "ran only if a graph led to them: ggml_vec_dot_ow_1_q8_1" in comparison_markdown(comparison)


def test_nothing_to_compare_is_an_error(pinned_llama, haswell):
    with pytest.raises(ParityError, match="--build takes one of x64"):
        compare_builds(pinned_llama, pinned_llama, Request())
    with pytest.raises(ParityError, match="Nothing was checked"):
        compare_builds(pinned_llama, pinned_llama, Request(select="rope and rms_norm"), "haswell")


def test_the_base_is_checked_again_only_when_it_changes(packaged, tmp_path, monkeypatch):
    monkeypatch.setattr("parity.jobs.base_cache.cache_dir", lambda: tmp_path / "cache")
    base, titles = copied(packaged, tmp_path), []

    def compared():
        titles.clear()
        request = Request(select="sum_rows and real")
        status = compare_builds(base, packaged.cpu_library, request, progress=lambda *step: titles.append(step[2]))
        return any(title.startswith("base") for title in titles), [change.before for change in status.changes]

    assert compared() == (True, [])
    assert compared() == (False, [])
    patch(base, lambda name: name == "ggml_compute_forward_sum_rows")
    assert compared() == (True, ["wrong"])


def test_a_base_that_gains_its_headers_is_checked_again(pin, tmp_path, monkeypatch):
    monkeypatch.setattr("parity.jobs.base_cache.cache_dir", lambda: tmp_path / "cache")
    (folder := tmp_path / "base").mkdir()
    for library in (pin.base, pin.registry, pin.llama, pin.cpu):
        shutil.copy(library, folder)

    def kept(name):
        checked = Checked(SimpleNamespace(results=()), {name: {}})
        return cached_check(Request(lib=[folder / pin.cpu.name]), lambda: checked).digests.keys()

    assert kept("first") == kept("second") == {"first"}
    for header in pin.headers:
        shutil.copy(header, folder)
    assert kept("with headers") == {"with headers"}
