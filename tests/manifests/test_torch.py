"""Functions on PyTorch's tensors. Its kernels were written without sight of the bounds, so none may be convicted."""

import pytest

import parity

torch = pytest.importorskip("torch")
F = torch.nn.functional


def rms_norm_by_steps(x, weight, eps):
    """As the Transformers library has it: the mean in float32, and the last product in the narrow type."""
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def rope_by_steps(x, positions, freq_base):
    k = x.shape[-1]
    angles = positions[:, None].double() * freq_base ** (-torch.arange(0, k, 2).double() / k)
    cos, sin = (torch.cat([it, it], -1).to(x.dtype) for it in (angles.cos(), angles.sin()))
    return x * cos + torch.cat([-x[..., k // 2 :], x[..., : k // 2]], -1) * sin


def attention(x, k_cache, v_cache, mask, scale):
    return F.scaled_dot_product_attention(x[None], k_cache[None], v_cache[None], mask, scale=scale, enable_gqa=True)[0]


HEADS_FIRST = {
    "x": "heads, tokens, k",
    "k_cache": "kv_heads, keys, k",
    "v_cache": "kv_heads, keys, v_size",
    "out": "heads, tokens, v_size",
}
SOUND = {
    "rms_norm": (rms_norm_by_steps, {}),
    "layer_norm": (lambda x, weight, bias, eps: F.layer_norm(x, x.shape[-1:], weight, bias, eps), {}),
    "soft_max": (lambda x, mask, scale: torch.softmax(x * scale + mask, -1), {}),
    "silu": (lambda x: x * torch.sigmoid(x), {}),
    "swiglu": (lambda x, y: F.silu(x) * y, {}),
    "gelu": (lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))), {}),
    "mul": (lambda x, y: x * y, {}),
    "rope": (
        rope_by_steps,
        {"axes": {"x": "heads, tokens, k", "out": "heads, tokens, k"}, "settings": {"mode": "neox"}},
    ),
}


def check(function, **options):
    (result,) = parity.check_function(function, tensors="torch", **options).results
    return result


@pytest.mark.parametrize("floats", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("op", SOUND)
def test_sound_functions_are_not_convicted(op, floats):
    function, options = SOUND[op]
    result = check(function, op=op, floats=floats, **options)
    assert result.verdict not in ("wrong", "crashed"), (result.detail, result.smallest)
    assert result.generated


@pytest.mark.parametrize("floats", ["F32", "F16", "BF16"])
def test_attention(floats, pinned_llama):
    result = check(
        attention, op=f"flash_attn {floats}", floats=floats, axes=HEADS_FIRST, llama=pinned_llama, against="x64"
    )
    assert result.verdict in ("rounding", "approximate"), (result.detail, result.smallest)


@pytest.mark.parametrize("floats", ["F16", "BF16"])
def test_a_linear_layer(floats):
    result = check(lambda w, x, bias: F.linear(x, w, bias), matmul=floats, x=floats, floats=floats)
    assert result.verdict not in ("wrong", "crashed"), (result.detail, result.smallest)


@pytest.mark.parametrize(
    ("op", "function", "words"),
    [
        ("rms_norm", lambda x, weight, eps: rms_norm_by_steps(x, 1 + weight, eps), "multiplies by 1 + weight"),
        ("rms_norm", lambda x, eps: rms_norm_by_steps(x, 1, 1e-6), "as if eps were 1e-06"),
        ("silu", lambda x: x * torch.sigmoid(1.702 * x), "computes the op gelu_quick"),
    ],
)
def test_a_fault_shows_through_bfloat16(op, function, words):
    result = check(function, op=op, floats=torch.bfloat16)
    assert result.verdict == "wrong"
    assert words in result.detail


def test_a_result_of_another_type_is_wrong():
    result = check(lambda x, y: (x + y).float(), op="add", floats="BF16")
    assert (result.verdict, result.cause) == ("wrong", "shape")
    assert "not bfloat16" in result.detail


def test_a_module_and_a_result_with_a_gradient():
    assert check(torch.nn.ReLU(), op="relu").verdict not in ("wrong", "crashed")
    assert check(lambda x, y: x.requires_grad_() + y, op="add").verdict == "exact"
