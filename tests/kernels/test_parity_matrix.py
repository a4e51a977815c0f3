import pytest

import parity


@pytest.mark.parity(by_case=True)
def test_exact(parity_report):
    parity.assert_ok(parity_report)
