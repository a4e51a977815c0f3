"""Softmax: of plain rows, and of attention's scores, which have heads and queries."""

from parity.ops.soft_max import extremes
from parity.ops.soft_max.rows import SoftMax
from parity.ops.soft_max.scores import ScoresSoftMax

__all__ = ["ScoresSoftMax", "SoftMax", "extremes"]
