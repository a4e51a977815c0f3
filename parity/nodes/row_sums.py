"""The mean and the running sum of each row."""

from parity.nodes.op import NodeOp
from parity.numeric.bounded import Bounded

MEAN = NodeOp("MEAN", Bounded.mean)
CUMSUM = NodeOp("CUMSUM", Bounded.cumsum)
