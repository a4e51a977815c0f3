"""The ops that are made from nodes get verdicts and causes like any other."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import parity
from parity.inputs.noise import Noise
from parity.native.targets import best_isa
from parity.ops import OPS
from parity.ops.base import CaseMaker, InLlama
from parity.reference.llama import find_llama
from parity.subjects.invocation import NativeSubject
from parity.subjects.library import Library, our_build
from parity.subjects.manifest import OUR_MANIFEST, read_manifest

F = np.float32


def pool(x, mode, kernel, stride, padding, counts_padding=False):
    def windows(values, fill):
        padded = np.pad(values, ((0, 0), (padding, padding)), constant_values=fill)
        return sliding_window_view(padded, kernel, axis=1)[:, ::stride]

    if mode == 0:
        return windows(x, -np.inf).max(axis=2).clip(np.finfo(F).min)
    return windows(x, 0).sum(axis=2) / windows(np.ones_like(x), counts_padding).sum(axis=2).clip(1)


def hc_post(x, residual, post, comb, order="rfk,rft->rtk"):
    return x[:, None] * post[..., None] + np.einsum(order, residual, comb)


def indexer(x, k_cache, weights, mask, floor=0):
    return np.einsum("thn,th->tn", np.maximum(x @ k_cache.T, F(floor)), weights) + mask


VERDICTS = {
    "abs": ("abs", lambda x: np.abs(x), "exact"),
    "a step at 0": ("unit_step", lambda x: (x >= 0).astype(F), "wrong"),
    "halves to even": ("round", lambda x: np.round(x), "wrong"),
    "the first of equal values": ("argmax", lambda x: x.argmax(axis=1).astype(np.int32), "exact"),
    "the largest magnitude": ("argmax", lambda x: np.abs(x).argmax(axis=1).astype(np.int32), "wrong"),
    "a cast": ("float_to_int", lambda x: x.astype(np.int32), "exact"),
    "a cast that rounds down": ("float_to_int", lambda x: np.floor(x).astype(np.int32), "wrong"),
    "a mean in float32": ("mean", lambda x: x.cumsum(axis=1)[:, -1] / F(x.shape[1]), "rounding"),
    "pooling": ("pool_1d", lambda x, **settings: pool(x, **settings), "exact"),
    "padding that counts": ("pool_1d", lambda x, **settings: pool(x, **settings, counts_padding=True), "wrong"),
    "always the maximum": ("pool_1d", lambda x, **settings: pool(x, **settings | {"mode": 0}), "wrong"),
    "streams in another order": ("hc_post", lambda x, **others: hc_post(x, **others), "rounding"),
    "comb transposed": ("hc_post", lambda x, **others: hc_post(x, **others, order="rfk,rtf->rtk"), "wrong"),
    "an indexer": ("lightning_indexer", lambda x, **others: indexer(x, **others), "rounding"),
    "no ReLU": ("lightning_indexer", lambda x, **others: indexer(x, **others, floor=-np.inf), "wrong"),
}


@pytest.mark.parametrize("name", VERDICTS)
def test_verdicts(name):
    op, function, verdict = VERDICTS[name]
    (result,) = parity.check_function(function, op=op).results
    assert result.verdict == verdict, result.detail
    assert name != "always the maximum" or result.cause == "setting"


def test_our_argmax_settles_ties_and_nans_as_llama_cpp_does(pinned_llama):
    """Any of equal values passes a check, but another one would change a model's logits."""
    op = OPS["argmax"]()
    x = Noise("ties").integers(0, 3, 200, 6).choose(np.array([0, 1, -np.inf, np.nan], F))
    kernel = next(kernel for kernel in read_manifest(OUR_MANIFEST).kernels if kernel.op == op)
    ggml, ours = find_llama(pinned_llama).builds["x64"].open(), Library(our_build(best_isa().name))
    try:
        wanted = InLlama.of(op).through(ggml, "vec_dot", case := op.case("ties", x=x))
        np.testing.assert_array_equal(NativeSubject(kernel, ours).run(case).output, wanted)
    finally:
        ggml.close()
        ours.close()


def test_a_window_that_does_not_fit_is_no_case():
    op = OPS["pool_1d"]()
    x = CaseMaker.of(op).random(Noise("pool"), {"rows": 2, "k": 4}).x
    assert [op.is_valid(op.case("", {"kernel": kernel}, x=x)) for kernel in (0, 4, 7)] == [False, True, False]
