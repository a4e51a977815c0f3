"""The Python API and the pytest plugin of release 0.1.0, called as its manual shows."""

import dataclasses
import shutil

import gguf
import numpy as np
import pytest

import parity
from parity.inputs.gguf_reader import read_gguf
from parity.inputs.model import open_model
from tests.release.user import DATA, FIXTURES, released

MODEL = DATA / "model.gguf"
Q8_0 = gguf.GGMLQuantizationType.Q8_0
X = np.linspace(-2, 3, 3 * 64, dtype=np.float32).reshape(3, 64)
COMMON = {"against": "x64", "llama": None, "dumps": FIXTURES / "dumps.gguf", "seed": 1, "all_rows": True}


@pytest.fixture(scope="module")
def kernels():
    return parity.load_kernels(isa="scalar")


@pytest.fixture(scope="module")
def tensor():
    return next(it for it in gguf.GGUFReader(MODEL).tensors if it.name == "output.weight")


def assert_all_equal(first, *others):
    for other in others:
        np.testing.assert_array_equal(other, first, strict=True)


def test_the_package_keeps_its_names():
    names = {"ParityError", "Report", "Result", "assert_ok", "check", "check_function", "load_kernels"}
    assert names <= set(parity.__all__)
    assert all(callable(getattr(parity, name)) for name in names)
    with pytest.raises(parity.ParityError):
        parity.check(str(DATA / "absent.gguf"))


@pytest.mark.usefixtures("in_release_folder")
def test_check_takes_every_option_and_reports_every_field(tmp_path):
    options = {"kernels": "faulty.toml", "lib": "other=libmine.so", "isa": "other", "require": ["other"], "timeout": 20}
    report = parity.check(model=None, select="length-37", accept="rounding", reproducers=tmp_path, **options, **COMMON)
    (result,) = report.results
    assert isinstance(report, parity.Report)
    assert isinstance(result, parity.Result)
    assert (list(report.failures), report.ok, report.exit_status) == ([result], False, 1)
    assert (result.kernel, result.build, result.ran, result.verdict) == ("subtract", "other", "native", "wrong")
    assert [str(path) for path in tmp_path.iterdir()] == [result.reproducer]

    old = released("check")
    (old_result,) = old["results"]
    for new, fields in ((result, old_result), (result.first, old_result["first"]), (report.coverage, old["coverage"])):
        assert [field for field in fields if not hasattr(new, field)] == []
    for frozen, field in ((report, "results"), (result, "verdict")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(frozen, field, None)
    with pytest.raises(AssertionError, match="subtract"):
        parity.assert_ok(report=report)


def test_check_function_takes_every_kind_of_function(kernels):
    for function, options in (
        (lambda data: gguf.dequantize(data, Q8_0), {"dequantize": Q8_0, "select": "blocks-3"}),
        (lambda x: kernels.quantize(x, "Q8_0"), {"quantize": "Q8_0", "select": "blocks-3"}),
        (lambda w, x: kernels.matmul(w, x, "Q4_0"), {"matmul": "Q4_0", "select": "blocks-3"}),
        (lambda w, x: kernels.matmul(w, x, "Q4_0"), {"matmul": "Q4_0", "x": "Q8_0", "select": "blocks-3"}),
        (kernels.soft_max, {"op": "soft_max", "select": "causal"}),
        (kernels.rms_norm, {"op": "rms_norm", "select": "weighted"}),
        (kernels.rope, {"op": "rope", "select": "factors"}),
        (kernels.swiglu, {"op": "swiglu", "select": "length-37"}),
    ):
        report = parity.check_function(function=function, model=None, accept="unchecked", **options, **COMMON)
        (result,) = report.results
        assert result.verdict == "exact" or result.cause == "libm-differs", options


def test_conversions_by_position_and_by_keyword(kernels, tensor):
    assert_all_equal(gguf.quantize(X, Q8_0), kernels.quantize(X, "Q8_0"), kernels.quantize(x=X, type=Q8_0))
    floats = gguf.dequantize(tensor.data, Q8_0)
    assert_all_equal(
        floats,
        kernels.dequantize(tensor),
        kernels.dequantize(tensor.data, "Q8_0"),
        kernels.dequantize(data=tensor.data, type=Q8_0),
    )
    assert_all_equal(
        floats[[3, 1]],
        kernels.get_rows(tensor, [3, 1]),
        kernels.get_rows(tensor.data, [3, 1], "Q8_0"),
        kernels.get_rows(table=tensor.data, indices=[3, 1], type=Q8_0),
    )


def test_matmul_by_position_and_by_keyword(kernels, tensor):
    product, bias = kernels.matmul(tensor, X), np.arange(32, dtype=np.float32)
    np.testing.assert_allclose(product, X @ gguf.dequantize(tensor.data, Q8_0).T, atol=0.05)
    assert_all_equal(
        product,
        kernels.matmul(tensor.data, X, "Q8_0"),
        kernels.matmul(tensor, kernels.quantize(X, "Q8_0")),
        kernels.matmul(kernels.pack(tensor), X),
        kernels.matmul(kernels.pack(tensor.data, "Q8_0"), X),
        kernels.matmul(kernels.pack(w=tensor.data, type=Q8_0), X, bias=None),
    )
    assert_all_equal(product + bias, kernels.matmul(w=tensor.data, x=X, type=Q8_0, bias=bias))


def test_decoder_ops_by_position_and_by_keyword(kernels):
    y, weight = X[::-1], X[0]
    assert_all_equal(
        kernels.rms_norm(X) * weight, kernels.rms_norm(X, weight), kernels.rms_norm(x=X, weight=weight, eps=1e-5)
    )
    assert_all_equal(kernels.silu(X) * y, kernels.silu(x=X) * y, kernels.swiglu(X, y), kernels.swiglu(x=X, y=y))
    assert_all_equal(kernels.soft_max(X + y), kernels.soft_max(X, y), kernels.soft_max(x=X, mask=y, scale=1))
    heads, positions, ones = X.reshape(3, 2, 32), np.arange(3, dtype=np.int32), np.ones(16, np.float32)
    defaults = {"dims": 32, "mode": "normal", "freq_base": 10000, "freq_scale": 1, "attn_factor": 1}
    assert_all_equal(
        kernels.rope(heads, positions),
        kernels.rope(heads, positions, ones),
        kernels.rope(x=heads, positions=positions, factors=ones, **defaults),
    )
    assert_all_equal(kernels.rope(heads, positions, mode="neox"), kernels.rope(heads, positions, mode=2))


def test_the_documented_readers(tensor):
    for model in (open_model(str(MODEL)), read_gguf(MODEL)):
        read = model.tensors["output.weight"]
        assert (model.metadata["general.architecture"], list(model.left_out)) == ("llama", [])
        assert (str(read.format), read.shape, read.rows, read.k) == ("Q8_0", (32, 64), 32, 64)
        assert np.array_equal(read.data, tensor.data)
        assert not read.data.flags.writeable


def test_the_marker_the_fixture_and_the_options_of_pytest(pytester, release_folder):
    folder = pytester.mkdir("mine")
    for name in ("every_key.toml", "libmine.so"):
        shutil.copy(release_folder / name, folder)
    (folder / "test_mine.py").write_text(
        "import parity, pytest\n"
        "@pytest.mark.parity(kernels='every_key.toml', select='add_in_place and length-37')\n"
        "def test_kernel(parity_report): parity.assert_ok(parity_report)\n"
        "@pytest.mark.parity(kernels='every_key.toml', select='add_in_place and edges', against='x64', by_case=True)\n"
        "def test_case(parity_report): parity.assert_ok(parity_report)\n"
    )
    options = ("--strict-markers", "-p", "no:hypothesispytest", "-m", "parity", "--parity-native")
    run = pytester.inline_run(*options, "--parity-require", "mine")
    passed = [report.nodeid.partition("::")[2] for report in run.listoutcomes()[0]]
    assert (run.ret, passed) == (0, ["test_kernel[add_in_place-mine]", "test_case[add_in_place-mine-edges]"])
    assert pytester.inline_run(*options, "--parity-require", "mine,neon", "-k", "test_case").ret == 1
