import pytest

import parity


@pytest.mark.parity
def test_exact(parity_report):
    parity.assert_ok(parity_report)
