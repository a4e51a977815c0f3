"""Adds up the evidence on one wrong formula over the layers, since an engine has the same code in all of them."""

from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np

from parity.arrays import Doubles
from parity.jobs.audit.results import Cause
from parity.jobs.audit.weighted_error import LIKELY_STANDARD_ERRORS, SURE_STANDARD_ERRORS, Amount
from parity.trace.graph import Node

MAX_USEFUL_STANDARD_ERROR = 1.0  # 36 layers with no more than this can still prove a fault
MAX_USELESS_SURPLUS = 3  # a formula is given up once its useless fits outnumber the others by this many


@dataclass
class PooledFits:
    """The amounts of one formula's move in the tensors of one role."""

    fits: dict[Node, tuple[Amount, Cause]] = field(default_factory=dict)
    _useless_surplus: int = 0  # the fits that were too noisy to be of use, less the others
    _can_show_alone: bool = False  # the last fit was precise enough to show the formula without the others
    is_too_large: bool = False  # its move is so large that the usual search for a cause finds it

    def add(self, tensor: Node, amount: Amount, cause: Cause) -> None:
        self.fits[tensor] = amount, cause
        self._useless_surplus += 1 if amount.standard_error > MAX_USEFUL_STANDARD_ERROR else -1
        self._can_show_alone = amount.standard_error * LIKELY_STANDARD_ERRORS < 1

    def add_no_move(self) -> None:
        self._useless_surplus += 1

    @property
    def is_worth_fitting(self) -> bool:
        """Whether another tensor could still show the formula, alone or together with the others."""
        if self.is_too_large or self._useless_surplus >= MAX_USELESS_SURPLUS:
            return False
        if self._can_show_alone or not self.fits:
            return True
        pooled = self.pooled()
        return 1 - pooled.value < SURE_STANDARD_ERRORS * pooled.standard_error

    def among(self, tensors: Container[Node]) -> "PooledFits":
        return PooledFits({tensor: fit for tensor, fit in self.fits.items() if tensor in tensors})

    def pooled(self) -> Amount:
        """The weighted mean. Its standard error grows if the tensors disagree by more than theirs allow."""
        values: Doubles = np.array([amount.value for amount, _ in self.fits.values()])
        weights = np.array([amount.standard_error**-2 for amount, _ in self.fits.values()])
        mean = np.average(values, weights=weights)
        disagreement = (weights * (values - mean) ** 2).sum() / max(len(values) - 1, 1)
        return Amount(float(mean), float(np.sqrt(max(disagreement, 1) / weights.sum())))
