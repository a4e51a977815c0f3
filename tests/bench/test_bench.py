import json
import statistics
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from parity.errors import ParityError
from parity.jobs.bench.options import Options, parse_shapes, parse_tokens
from parity.jobs.bench.peer import LlamaPeer
from parity.jobs.bench.plan import make_plan
from parity.jobs.bench.run import run_benchmark
from parity.native.targets import best_isa, isas
from parity.report.bench_views import bench_json
from parity.selection import Selection

SMALL = {"shapes": parse_shapes("136x512"), "tokens": (1, 9), "rounds": 2}
DOT, ROWS = "w, x, out, k", "w, x, out, rows, k"
MINE = {
    "returned": ("w, x, k", "exact"),
    "backwards": (DOT, "rounding"),
    "short_by_a_block": (DOT, "wrong"),
    "crashes": (DOT, "crashed"),
    "many_arguments": (f"1.0, 1, 2, 3, 4, 5, 6, 2.0:f64, {DOT}", "exact"),
    "split": (f"{ROWS}, ith, nth", "exact"),
    "second_thread_differs": (f"{ROWS}, ith, nth", "rounding"),
    "skips_last_row": (ROWS, "wrong"),
}


def results_of(select="", **options):
    return bench_json(run_benchmark(Options(selection=Selection(select), **(SMALL | options))))["results"]


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mine")
    source = Path(__file__).with_name("mine.c")
    subprocess.run(["cc", "-O1", "-ffp-contract=off", "-shared", "-fPIC", source, "-o", folder / "mine.so"], check=True)
    lines = [f'{name} = {{ w = "Q8_0", x = "Q8_0", args = "{args}" }}' for name, (args, _) in MINE.items()]
    (folder / "mine.toml").write_text("\n".join(['against = "x64"', 'builds.mine = "mine.so"', "[matmul]", *lines]))
    return folder / "mine.toml"


def test_a_users_kernels_are_timed_only_when_right(manifest):
    results = results_of(manifest=manifest)
    assert {(it["kernel"], it["verdict"]) for it in results} == {(name, want) for name, (_, want) in MINE.items()}
    for result in results:
        assert (result["ratio"] is not None) == result["ok"]
        assert result["ok"] == (result["kernel"] in ("returned", "backwards", "many_arguments", "split"))
        assert (result["threaded"] is not None) == (result["kernel"] == "split")


def test_the_timed_calls_start_from_floats_through_the_librarys_own_quantizer(manifest):
    other = manifest.with_name("other.toml")
    other.write_text(f'{manifest.read_text()}\n[quantize]\nbad_quantizer = {{ type = "Q8_0", args = "x, out, k" }}')
    results = results_of("split or returned", manifest=other)
    assert {(it["quantizer"], it["verdict"]) for it in results} == {("bad_quantizer", "wrong")}


def test_the_command_falls_back_to_scalar_code_and_says_so(tmp_path):
    words = ["-k", "q4_0", "--shapes", "136x512", "--tokens", "1,9", "--rounds", "3", "--json", tmp_path / "out.json"]
    shown = subprocess.check_output([sys.executable, "-m", "parity", "bench", *words], text=True)
    assert "our scalar code" in shown
    document = json.loads((tmp_path / "out.json").read_text())
    builds = {it["build"]: it for it in document["builds"]}
    assert builds.keys() == isas().keys()
    for name, build in builds.items():
        assert (build["not_measured"] is None) == (name == best_isa().name) == (f"{name}: not measured" not in shown)
    assert len(builds[best_isa().name]["limits"]["dot"]["cpu_seconds"]) == 3
    assert {it["kernel"] for it in document["results"]} == {
        "gemm_nt_q4_0_q8_0",
        "gemm_packed_q4_0_q8_0",
        "dequant_q4_0",
    }
    for result in document["results"]:
        ours, peer, is_packed = result["ours"], result["peer"], "packed" in result["kernel"]
        assert (result["verdict"], peer["name"], len(ours["cpu_seconds"])) == ("exact", "scalar", 3)
        assert ours["work"] == 136 * 512 * (2 * result["tokens"] if result["section"] == "matmul" else 1)
        assert result["ratio"] == pytest.approx(
            statistics.median(peer["cpu_seconds"]) / statistics.median(ours["cpu_seconds"])
        )
        assert (ours["pack_seconds"] is not None) == (result["threaded"] is not None) == is_packed


def test_the_peer_is_the_fastest_of_plain_and_repacked(pinned_llama, pinned_build):
    if not isas()["avx2"].is_native:
        pytest.skip("needs AVX2")
    pinned_build("haswell")
    for result in results_of("packed and (q4_0 or q8_0_q8_0)", llama=pinned_llama, isas=["avx2"]):
        paths = ["haswell/batch", "haswell/repack"] if result["type"] == "Q4_0" else ["haswell/batch"]
        assert [peer["name"] for peer in result["peers"]] == paths
        assert result["peer"]["rate"] == max(peer["rate"] for peer in result["peers"])


def test_an_unnamed_llama_build_is_a_peer_for_every_section(conda_llama):
    results = results_of("packed_q6_k or quant_q8_0 or f16", llama=conda_llama, tokens=(2,))
    assert {it["section"] for it in results} == {"matmul", "dequantize", "quantize"}
    assert all(it["verdict"] == "exact" and it["peer"]["name"].startswith("local/") for it in results)


def test_builds_that_are_not_native_are_never_timed():
    foreign = [name for name, isa in isas().items() if not isa.is_native]
    with pytest.raises(ParityError, match="never timed"):
        make_plan(Options(isas=foreign))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: parse_shapes("4096"), "ROWSxK"),
        (lambda: parse_shapes("0x32"), "ROWSxK"),
        (lambda: parse_tokens("1,0"), "list of counts"),
        (lambda: Options(shapes=parse_shapes("999999x999999")), "smaller"),
        (lambda: Options(rounds=0), "--rounds"),
        (lambda: Options(against="haswell"), "needs --llama"),
        (lambda: results_of("no_such_kernel"), "matches no name"),
        (lambda: results_of("q4_k", shapes=parse_shapes("8x96")), "block length, 256"),
    ],
)
def test_bad_options_name_their_fix(attempt, message):
    with pytest.raises(ParityError, match=message):
        attempt()


@pytest.mark.parametrize(
    ("name", "vectors"), [("x64", "no AVX or NEON"), ("sandybridge", "avx)"), ("haswell", "avx2)")]
)
def test_a_peer_says_which_vectors_it_was_built_with(pinned_build, name, vectors):
    if not isas()["avx2"].is_native:
        pytest.skip("this CPU has no AVX2")
    with closing(LlamaPeer(pinned_build(name))) as peer:
        assert f"{name} (built with {vectors}" in peer.description
