"""The search for the smallest failing sizes, on predicates whose answer is known."""

import pytest

from parity.shrink import few_guesses, many_guesses, smallest_failing


@pytest.mark.parametrize("guesses", [few_guesses, many_guesses])
def test_every_threshold_is_found_in_few_runs(guesses):
    for threshold in (1, 2, 39, 41, 97, 1000, 4097, 65537, 70001):
        asked = set()

        def fails(sizes, threshold=threshold, asked=asked):
            asked.add(sizes["rows"])
            return sizes["rows"] >= threshold

        assert smallest_failing({"rows": 70001}, {"rows": 1}, fails, guesses=guesses) == {"rows": threshold}
        assert len(asked) < 150


def test_four_axes_keep_their_steps_and_an_axis_without_one_stays():
    def fails(sizes):
        return sizes["ne0"] > 100 and sizes["ne2"] > 1

    sizes = {"ne0": 4096, "ne1": 77, "ne2": 8, "ne3": 3}
    smallest = smallest_failing(sizes, {"ne0": 32, "ne1": 1, "ne2": 1}, fails)
    assert smallest == {"ne0": 128, "ne1": 1, "ne2": 2, "ne3": 3}


def test_a_fault_of_a_remainder_is_followed_down():
    def fails(sizes):
        return sizes["k"] > 600 and sizes["k"] % 16 == 11

    assert smallest_failing({"k": 4107}, {"k": 1}, fails, guesses=few_guesses) == {"k": 603}


def test_an_axis_is_lowered_again_after_another():
    def fails(sizes):
        return sizes["rows"] >= sizes["tokens"] >= 5

    assert smallest_failing({"rows": 90, "tokens": 50}, {"rows": 1, "tokens": 1}, fails) == {"rows": 5, "tokens": 5}


def test_only_sizes_that_go_together_are_tried():
    def whole_groups(sizes):
        return sizes | {"heads": -(-sizes["heads"] // sizes["kv_heads"]) * sizes["kv_heads"]}

    def fails(sizes):
        assert sizes["heads"] % sizes["kv_heads"] == 0
        return sizes["heads"] > sizes["kv_heads"] > 2

    smallest = smallest_failing({"heads": 32, "kv_heads": 8}, {"heads": 1, "kv_heads": 1}, fails, fit=whole_groups)
    assert smallest["heads"] == 2 * smallest["kv_heads"] == 6


def test_retries_reach_the_threshold_of_a_fault_that_most_values_hide():
    smallest = smallest_failing(
        {"k": 1000}, {"k": 1}, lambda sizes: sizes["k"] == 512, fails_on_retry=lambda sizes: sizes["k"] > 300
    )
    assert smallest == {"k": 301}
