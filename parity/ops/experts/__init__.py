"""The ops of a mixture of experts, in which `ids[token, slot]` chooses the weights for each of a token's slots."""

from parity.ops.experts.add_id import AddId
from parity.ops.experts.mul_mat_id import MulMatId

__all__ = ["AddId", "MulMatId"]
