import shutil

import pytest

from parity.errors import ParityError
from parity.locate import FIXTURES
from parity.trace.libllama import locate
from parity.trace.options import Options
from parity.trace.record import record_trace
from parity.trace.size import expected_size, require_room
from tests.cli import run_parity

TOKENS = list(range(100, 140))


@pytest.mark.parametrize("options", [Options(batch=16), Options(steps=6, layers=frozenset({1}), flash_attention=True)])
def test_the_expected_size_is_near_the_real_one(pinned_llama, fixture_model, tmp_path, options):
    real = record_trace(fixture_model.path, pinned_llama, TOKENS, tmp_path / "t", options).path.stat().st_size
    assert 0.95 * real <= expected_size(locate(pinned_llama), fixture_model, TOKENS, options) <= 1.5 * real


def test_the_disk_needs_room_for_two_copies(tmp_path):
    free = shutil.disk_usage(tmp_path).free
    require_room(tmp_path / "t", free // 4)
    with pytest.raises(ParityError):
        require_room(tmp_path / "t", free * 3 // 4)


def test_a_trace_that_no_disk_holds_is_refused_before_it_starts(pinned_llama, tmp_path):
    options = "--llama", pinned_llama, "--tokens", "5,6", "--steps", 10**9, "-o", tmp_path / "t"
    assert run_parity("trace", FIXTURES / "model.gguf", *options).status == 2
    assert not any(tmp_path.iterdir())
