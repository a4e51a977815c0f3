"""What an op is declared with, and what it gets from that."""

from parity.ops.base.case import Case, Number
from parity.ops.base.causes import Diagnosis
from parity.ops.base.ggml import Ggml, GgmlFunction, Graph, NoKernel, TracedNode
from parity.ops.base.lab import Experiments, Lab, close, last_passing, require
from parity.ops.base.op import Formula, Op, Operand, Setting, Spelling
from parity.ops.base.references import Reference
from parity.ops.base.runs import GUARDED, ROOMY, Fault, Finding, Layout, Outcome
from parity.ops.base.soundness import ULP, UNDERFLOW, Arithmetic, Bound, Coarse, Estimate, Soundness, Verdict

__all__ = [
    "GUARDED",
    "ROOMY",
    "ULP",
    "UNDERFLOW",
    "Arithmetic",
    "Bound",
    "Case",
    "Coarse",
    "Diagnosis",
    "Estimate",
    "Experiments",
    "Fault",
    "Finding",
    "Formula",
    "Ggml",
    "GgmlFunction",
    "Graph",
    "Lab",
    "Layout",
    "NoKernel",
    "Number",
    "Op",
    "Operand",
    "Outcome",
    "Reference",
    "Setting",
    "Soundness",
    "Spelling",
    "TracedNode",
    "Verdict",
    "close",
    "last_passing",
    "require",
]
