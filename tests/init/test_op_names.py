"""The table of C names refers to ops and roles by name, so a rename must not leave it behind."""

import pytest

from parity.init.op_names import OP_NAMES, names_of
from parity.ops import OPS
from parity.ops.base import Op
from parity.subjects.kernel import roles_of


@pytest.mark.parametrize("name", OP_NAMES)
def test_every_entry_names_the_roles_of_an_op(name):
    assert set(OP_NAMES[name].parameters) <= set(roles_of(OPS[name]))


def test_an_op_without_an_entry_is_known_by_its_own_name():
    class Unlisted(Op):
        name = "unlisted"

    assert [spelling.pattern for spelling in names_of(Unlisted).spellings] == ["unlisted"]
