"""A fork that is one libggml with an older API. older_api.c has what it lacks and what it defines otherwise."""

import re
import subprocess
from pathlib import Path

import pytest

import parity
from parity.jobs.compare import compare_builds
from parity.jobs.request import Request
from parity.subjects.ggml_files import exported_functions

SOURCE = Path(__file__).with_name("older_api.c")
NEWER = re.compile(r"_Z|ggml_(backend_(dev|reg|cpu_reg)|cpu_|get_type_traits|graph_n|version|commit)")


@pytest.fixture(scope="module")
def older(packaged, tmp_path_factory):
    folder = tmp_path_factory.mktemp("older")
    own = set(re.findall(r"^\w.*?(ggml_\w+)\(", SOURCE.read_text(), re.MULTILINE))
    names = (name for name in exported_functions(packaged.cpu_library) - own if re.match(r"ggml_|\w*quantize_", name))
    (folder / "forwarded.h").write_text("".join(f"FORWARD({name})\n" for name in names if not NEWER.match(name)))
    paths = [f'-DBASE_LIBRARY="{packaged.base_library}"', f'-DCPU_LIBRARY="{packaged.cpu_library}"', f"-I{folder}"]
    subprocess.run(["cc", "-std=gnu11", "-shared", "-fPIC", *paths, SOURCE, "-o", folder / "libggml.so"], check=True)
    return folder / "libggml.so"


def verdicts(report):
    return {result.kernel: "right" if result.verdict in report.accept else result.verdict for result in report.results}


def check(select, **options):
    return parity.check(select=select, accept="exact,rounding,approximate", effort="quick", **options)


def test_exports_run_unless_their_types_are_others(older):
    report = check("ggml_vec_dot and (q4_0 or q4_k or q5_0) and not generated", lib=older)
    assert verdicts(report) == {
        "ggml_vec_dot_q5_0_q8_0": "right",
        "ggml_vec_dot_q4_0_q8_0": "skipped",
        "ggml_vec_dot_q4_K_q8_K": "skipped",
    }
    assert report.ok


def test_functions_that_need_more_than_the_pins_are_not_called(older):
    report = check("concat and f32 or quantize and iq3_xxs and real", lib=older)
    assert "quantize_row_iq3_xxs" not in verdicts(report)
    assert any("quantize_row_iq3_xxs" in gap.names for gap in report.not_checked)
    assert not [gap for gap in report.not_checked if "builds no such node" in gap.why]


def test_graphs_run_and_only_a_real_fault_is_convicted(older):
    select = "silu_back or tri and not solve or (silu or sum_rows or ssm_conv or top_k) and not generated"
    assert verdicts(check(select, lib=older)) == {
        "silu F32": "right",
        "top_k F32": "right",
        "sum_rows F32": "wrong",
        "ssm_conv F32": "skipped",
        "SILU_BACK": "skipped",
        "TRI": "skipped",
    }


def test_attention_takes_its_masks(older):
    report = check("flash_attn and f16 and causal and not q and not bf16", lib=older)
    assert verdicts(report) == {"flash_attn F16": "right"}
    assert report.ok
    assert not [gap for gap in report.not_checked if any("flash_attn" in name for name in gap.names)]


def test_a_folder_with_it_is_compared_and_lists_its_backends(older):
    comparison = compare_builds(older.parent, older.parent, Request(select="silu and real"))
    assert (comparison.exit_status, comparison.unchanged) == (0, ("silu F32",))
    assert check("silu and real", backend="cpu", llama=older.parent).ok
