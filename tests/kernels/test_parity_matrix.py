"""Every kernel of ours, in every build that runs here, against the recorded bits."""

import pytest

import parity


# The generated cases are left to `make llamacpp-parity-full`, which runs them for the same kernels and builds.
@pytest.mark.parity(select="not generated")
def test_exact(parity_report):
    parity.assert_ok(parity_report)
