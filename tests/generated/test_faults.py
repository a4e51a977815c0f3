"""Faults that small fixed cases do not show: each is convicted, with its cause and where it starts."""

import json
import resource
import shlex
from unittest import mock

import gguf
import numpy as np
import pytest
from typer.testing import CliRunner

import parity
from parity.cli import app
from parity.formats import by_name
from parity.inputs.noise import Noise
from parity.native.targets import HOST_ARCH
from parity.ops import OPS
from parity.ops.base import CaseMaker
from tests.generated.libraries import assert_judged

SIZES = "size-dependent"
# By kernel: its file, the effort, the verdict, the cause, and what the detail must say.
FAULTS = {
    # Sizes in combination
    "one_token_path_drops_rows": ("sizes", "standard", "wrong", "length-limit", "wrong at 1 token", "wrong from 1,024"),
    "later_panel_overwrites": ("sizes", "standard", "wrong", SIZES, "23 rows, wrong from 24", "wrong from 3,104"),
    "full_tile_stores_past_end": ("sizes", "standard", "crashed", "write-past-end", "4 tokens, 64 rows, K = 96"),
    # A large axis
    "token_block_restarts": ("sizes", "standard", "wrong", SIZES, "right up to 96 tokens, wrong from 97"),
    "row_block_restarts": ("sizes", "standard", "wrong", SIZES, "right up to 128 rows, wrong from 129"),
    "row_counter_of_16_bits": ("sizes", "standard", "wrong", SIZES, "right up to 65,536 rows, wrong from 65,537"),
    # A feature at size
    "bias_in_each_panel": ("sizes", "standard", "wrong", SIZES, "wrong from 4,128", "right without bias"),
    "stride_in_first_panel": ("sizes", "standard", "wrong", SIZES, "wrong from 2,080", "with gaps between rows"),
    "aligned_path_drops_a_block": ("sizes", "standard", "wrong", SIZES, "wrong from 2,048", "buffers are aligned"),
    # Remainders
    "tail_switch_entry": ("sizes", "standard", "wrong", "block-count", "wrong at K = 896, right at 864 and 928"),
    # Other ops at real sizes
    "rope_of_16_heads": ("decoder", "standard", "wrong", "operand", "i % 16", "right up to 16 heads, wrong from 17"),
    "rope_of_192_dims": ("decoder", "standard", "wrong", SIZES, "right up to K = 192, wrong from 194"),
    "rope_table_wraps": ("decoder", "quick", "wrong", "position-limit", "position 131,071, and wrong at 131,072"),
    "norm_weight_wraps": ("decoder", "quick", "wrong", "operand", "i % 32", "wrong from 33", "right without weight"),
    "norm_sums_4096": ("decoder", "standard", "wrong", SIZES, "right up to K = 4,096, wrong from 4,097"),
    "row_index_of_16_bits": (
        "decoder",
        "standard",
        "wrong",
        "operand",
        "16 bits of indices. Varied",
        "from 65,537",
    ),
    # Values by position
    "softmax_max_of_first_256": ("decoder", "quick", "wrong", SIZES, "K = 256, wrong from 257", "NaN"),
    "softmax_assumes_causal": ("decoder", "quick", "wrong", SIZES, "right without mask"),
    "stops_at_zero_block": ("sizes", "quick", "wrong", "value-dependent", "right on the fixed cases"),
    # Old contents
    "reads_old_output": ("sizes", "quick", "wrong", "reads-old-output", "NaN"),
    "batch_path_caches": ("sizes", "standard", "wrong", "stateful"),
    "cache_checks_the_ends": ("sizes", "quick", "wrong", "stateful"),
    # Threads
    "part_clears_the_next": ("threads", "quick", "wrong", "row-split", "writes outside its part"),
    "small_parts_overlap": ("threads", "standard", "wrong", "row-split", "writes outside its part"),
    "parts_share_a_buffer": ("threads", "standard", "wrong", "race", "never when they run in turn"),
    # Causes that are easily taken for others
    "norm_floors_eps": ("decoder", "quick", "wrong", "setting", "as if eps were 0.0001"),
    "half_accumulator": ("methods", "quick", "wrong", "half-precision", "half precision"),
    "half_lanes": ("methods", "quick", "wrong", "half-precision", "half precision"),
    "rope_whole_head": ("decoder", "quick", "wrong", "setting", "takes its frequencies from the whole head"),
    "rope_short_position": ("decoder", "quick", "wrong", "operand", "positions in a signed 16-bit integer"),
    "remembers_first_k": ("sizes", "quick", "wrong", "stateful", "fails after other calls"),
    "thread_not_joined": ("threads", "quick", "crashed", "write-after-return", "after it has returned"),
}


def result_of(libraries, kernel):
    file, effort, *_ = FAULTS[kernel]
    return libraries.result(file, kernel, effort)


@pytest.mark.parametrize("kernel", FAULTS)
def test_verdict_and_cause(libraries, kernel):
    assert_judged(result_of(libraries, kernel), *FAULTS[kernel][2:])


@pytest.mark.parametrize("kernel", ["remembers_first_k", "batch_path_caches", "token_block_restarts"])
def test_the_again_command_fails_again(libraries, kernel, tmp_path):
    """Each check has new workers, so no state is left from the first."""
    first = result_of(libraries, kernel)
    run = CliRunner().invoke(app, [*shlex.split(first.again)[1:], "--json", str(tmp_path / "again.json")])
    (again,) = json.loads((tmp_path / "again.json").read_text())["results"]
    assert (run.exit_code, again["verdict"], again["cause"]) == (1, first.verdict, first.cause)


@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_STACK)[0] not in range(1 << 25), reason="needs a stack limit")
def test_a_stack_buffer_that_grows_with_the_batch(libraries):
    result = libraries.result("sizes", "stack_grows_with_batch", "standard")
    assert_judged(result, "crashed", "sigsegv", "tokens, wrong from")


def test_a_fault_of_position_is_not_blamed_on_sizes(libraries):
    """One token and one head show it."""
    assert "right up to" not in result_of(libraries, "rope_table_wraps").detail


def test_an_accumulator_shared_under_openmp(libraries, monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")  # or its barriers spin
    result = libraries.result("openmp", "shared_accumulator", flags=("-fopenmp",))
    assert_judged(result, "wrong", "not-repeatable", "is not repeatable")


@pytest.mark.skipif(HOST_ARCH != "x86_64", reason="needs x86-64")
@pytest.mark.parametrize(("kernel", "deed"), [("changes_rbx", "register rbx"), ("leaves_mmx_on", "MMX state on")])
def test_a_broken_calling_convention(libraries, kernel, deed):
    assert_judged(libraries.result("sizes", kernel), "wrong", "calling-convention", deed)


def test_a_far_position_does_not_excuse_an_error_in_an_exact_angle(libraries):
    assert_judged(libraries.result("decoder", "rope_first_pair_drifts"), "approximate", "coarse-sincos")


@pytest.mark.parametrize("name", ["IQ1_M", "IQ1_S", "IQ2_S", "IQ2_XS", "IQ3_S"])
def test_a_wrong_grid_entry_that_no_fixed_case_has_is_named(name):
    fmt, decoder = by_name(name), getattr(gguf.quants, name)
    decoder.init_grid()
    op, grid = OPS["dequantize"](fmt), decoder.grid.copy()
    used = np.concatenate(
        [fmt.entries(fmt.blocks(it.x).ravel()).ravel() for it in CaseMaker.of(op).cases(Noise(str(op)))]
    )
    entry = np.bincount(used, minlength=decoder.grid_shape[0]).argmin()
    grid[..., entry, 2] += 1

    def with_a_typo(blocks):
        with mock.patch.object(decoder, "grid", grid):
            return decoder.dequantize(blocks)

    (result,) = parity.check_function(with_a_typo, dequantize=name).results
    assert entry not in used
    assert_judged(result, "wrong", "table-entry", f"grid entry {entry} of {name}", "value 2")
