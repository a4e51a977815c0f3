"""The ops that carry a state from token to token."""

from parity.ops.recurrent.gated_delta_net import GatedDeltaNet
from parity.ops.recurrent.ssm_conv import SsmConv
from parity.ops.recurrent.ssm_scan import SsmScan

__all__ = ["GatedDeltaNet", "SsmConv", "SsmScan"]
