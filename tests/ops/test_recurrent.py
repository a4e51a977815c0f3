"""The ops that carry a state: planted faults, sound twins, and their bounds over long sequences."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import parity
from parity.inputs.noise import Noise
from parity.native.compile import host_compiler
from parity.native.targets import HOST_ARCH, host_features
from parity.ops.base import CaseMaker
from parity.ops.recurrent import GatedDeltaNet, SsmScan

SOURCE = Path(__file__).with_name("recurrent_kernels.c")
SCAN, DELTA = "x, dt, a, b, c, state", "query, key, x, gate, beta, state, out, tokens, heads, key_heads, k"
# Each way of calling, as its section, its function with any constants, its args and its other keys.
CALLS = {
    "conv_step": ("ssm_conv", "conv_step", "x, state, weight, bias, out, channels, k, activation", ""),
    "conv_window": ("ssm_conv", "conv_window", "window, weight, out, tokens, channels, k", ""),
    "conv_column": ("ssm_conv", "conv_window", "window, weight, out, 1, channels, k", ""),
    "scan": ("ssm_scan", "scan", f"{SCAN}, ids, out, sequences, tokens, heads, head_dim, groups, k, decay", ""),
    "scan_one": ("ssm_scan", "scan", f"{SCAN}, ids, out, 1, 1, heads, head_dim, groups, k, decay", ""),
    "scan_batch": (
        *("ssm_scan", "scan", f"{SCAN}, null, out, sequences, 1, heads, head_dim, groups, k, 0"),
        ", fixed = { tokens = 1 }",
    ),
    "scan_fixed": (
        *("ssm_scan", "scan", f"{SCAN}, ids, out, 3, 3, heads, head_dim, groups, k, 0"),
        ", fixed = { sequences = 3, tokens = 3 }",
    ),
    "mamba_step": ("ssm_scan", "mamba_step", f"{SCAN}, dt_bias, skip, out, new_state, heads, k", ', decay = "element"'),
    "chunks_64": ("ssm_scan", "chunked_scan 64", f"{SCAN}, out, tokens, heads, head_dim, groups, k", ""),
    "chunks_256": ("ssm_scan", "chunked_scan 256", f"{SCAN}, out, tokens, heads, head_dim, groups, k", ""),
    "delta": ("gated_delta_net", "delta_rule", f"{DELTA}, decay, scale", ""),
    "delta_by_keys": (
        *("gated_delta_net", "delta_rule_by_keys", DELTA),
        ', axes = { state = "sequences, heads, k, values" }',
    ),
    "delta_chunks": ("gated_delta_net", "chunked_delta_rule", DELTA, ', grouping = "consecutive"'),
}
EXACT = ("conv_window", "conv_column", "mamba_step")
CAUSES = {
    ("conv_window", "FUSED"): ("fused-multiply-add", "fuses each multiply and add"),
    ("conv_window", "ZERO_STATE"): ("wrong-formula", "pads with zeros"),
    ("conv_step", "REVERSED_TAPS"): ("operand", "weight in reverse"),
    ("conv_step", "STATE_NOT_SHIFTED"): ("not-written", "never stores the state"),
    ("conv_step", "NO_SILU"): ("setting", "leaves out SiLU"),
    ("scan", "OTHER_GROUPING"): ("operand", "h % groups"),
    ("scan", "NO_THRESHOLD"): ("not-stabilized", "softplus overflows: it gives inf for dt = 89"),
    ("scan", "LOW_THRESHOLD"): ("wrong-formula", "gives dt itself too early, as for dt = 8.1"),
    ("scan", "NO_SOFTPLUS"): ("wrong-formula", "without softplus"),
    ("scan", "OLD_STATE"): ("wrong-formula", "state before the token"),
    ("scan", "IGNORES_IDS"): ("operand", "ignores ids"),
    ("scan_one", "IGNORES_IDS"): ("operand", "ignores ids"),
    ("scan", "BF16_STATE"): ("half-precision", "bfloat16"),
    ("scan", "COARSE_EXP"): ("coarse-exp", "one token's decay"),
    ("mamba_step", "LATE_BIAS"): ("wrong-formula", "dt_bias after softplus"),
    ("chunks_64", "STATE_RESET"): ("size-dependent", "a state of zeros after every 64 tokens"),
    ("chunks_256", "BORDER_DECAY"): ("size-dependent", "goes wrong at token 256"),
    ("chunks_64", "LAST_CHUNK_LOST"): ("dropped-tail", "after the last whole chunk of 64"),
    ("chunks_64", "DIVIDED_DECAYS"): ("not-stabilized", "strong decays"),
    ("delta", "OTHER_GROUPING"): ("setting", "grouping consecutive"),
    ("delta", "NO_SCALE"): ("wrong-formula", "does not divide by sqrt(k)"),
    ("delta", "RECALLS_UNDECAYED"): ("wrong-formula", "before the decay"),
    ("delta", "TRANSPOSED"): ("operand", "transposed"),
    ("delta_chunks", "STATE_RESET"): ("size-dependent", "a state of zeros after every 64 tokens"),
    ("delta_chunks", "DIVIDED_DECAYS"): ("not-stabilized", "strong decays"),
}


def wrapper(name, function, constants):
    """Exports a function of the source with its last arguments built in."""
    parameters = re.search(rf"void {function}\((.*?)\)", SOURCE.read_text(), re.DOTALL)[1].split(",")[: -len(constants)]
    arguments = [*(re.search(r"\w+$", it)[0] for it in parameters), *constants]
    return f"void {name}({','.join(parameters)}) {{ {function}({', '.join(arguments)}); }}"


def manifest_for(folder, planted):
    source, lines = [f'#include "{SOURCE}"'], ['builds.mine = "mine.so"']
    for call, fault in planted:
        section, function, args, keys = CALLS[call]
        function, *constants = function.split()
        source.append(wrapper(f"{call}_{fault}", function, [*constants, fault]))
        lines.append(f'{section}.{call}_{fault} = {{ args = "{args}"{keys} }}')
    (folder / "mine.c").write_text("\n".join(source))
    (folder / "mine.toml").write_text("\n".join(lines))
    command = [*host_compiler(), "-O1", "-ffp-contract=off", "-shared", "-fPIC", "mine.c", "-lm", "-o", "mine.so"]
    if HOST_ARCH == "x86_64" and "fma" in host_features():  # or each fmaf is a call into libm
        command.append("-mfma")
    subprocess.run(command, check=True, cwd=folder)
    return folder / "mine.toml"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    manifest = manifest_for(tmp_path_factory.mktemp("recurrent"), [*((call, "NONE") for call in CALLS), *CAUSES])
    return {it.kernel: it for it in parity.check(kernels=manifest).results}


def checked(result):
    if result.cause == "libm-differs":
        pytest.skip(result.detail)
    return result


@pytest.mark.parametrize("call", CALLS)
def test_a_sound_kernel_is_not_convicted(results, call):
    assert checked(results[f"{call}_NONE"]).verdict == ("exact" if call in EXACT else "rounding")


@pytest.mark.parametrize(("call", "fault"), CAUSES)
def test_a_planted_fault_gets_its_cause(results, call, fault):
    result, (cause, words) = checked(results[f"{call}_{fault}"]), CAUSES[call, fault]
    assert (result.verdict, result.cause) == ("rounding" if fault == "FUSED" else "wrong", cause), result.detail
    assert words in result.detail


def test_a_python_function_gets_a_table_of_states():
    def conv(x, state, weight, ids):
        window = np.concatenate([state[ids], x.transpose(0, 2, 1)], axis=2)
        out = sum(window[..., tap : tap + x.shape[1]] * weight[:, tap, None] for tap in range(weight.shape[1]))
        return out.transpose(0, 2, 1), window[..., x.shape[1] :]

    (result,) = parity.check_function(conv, op="ssm_conv").results
    assert result.verdict == "exact", result.detail


@pytest.mark.parametrize(("op", "shape"), [(SsmScan(), (1, 4096, 6, 2, 1, 16)), (GatedDeltaNet(), (1, 4096, 6, 1, 16))])
def test_the_bound_stays_tight_over_a_long_prompt(op, shape):
    case = CaseMaker.of(op).named(Noise("long"), "long", shape)
    estimate = op.arithmetic(case)
    exact, allowed = (case.split(it)[0][0, -512:] for it in (estimate.exact, estimate.rounding))
    by_head = np.median(allowed, axis=(0, 2)) / np.median(np.abs(exact), axis=(0, 2))
    assert np.median(by_head) < 5e-4
    assert by_head.max() < 1e-2
