"""What an op is declared with, and what it gets from that."""

from parity.ops.base.case import PART, Case, Number, Sizes, axis_noun, size_words
from parity.ops.base.causes import FIXES, Diagnosis
from parity.ops.base.ggml import Ggml, GgmlFunction, Graph, NoKernel, TracedNode
from parity.ops.base.lab import Experiments, History, Inconclusive, Lab, close, last_passing, require
from parity.ops.base.op import Formula, Op, Restatement
from parity.ops.base.pool import Pool
from parity.ops.base.references import BATCHED_PATHS, PATHS, RECORDED_BUILDS, Reference, build_rank, parse_reference
from parity.ops.base.roles import Operand, Setting, Size
from parity.ops.base.runs import GUARDED, ROOMY, Fault, Finding, Layout, Outcome
from parity.ops.base.soundness import SOUND, ULP, UNDERFLOW, Arithmetic, Bound, Coarse, Estimate, Soundness, Verdict
