"""What an op is declared with, and what it gets from that."""

from parity.faults.rewrite import Number, Rewrite
from parity.ops.base.case_maker import CaseMaker
from parity.ops.base.causes import FIXES, NO_FIX, Diagnosis
from parity.ops.base.diagnostics import Diagnostics
from parity.ops.base.extremes import Extremes, HardInput
from parity.ops.base.faults import (
    Formula,
    KnownFaults,
    misreadings,
    sound_formulas,
    wrong_formulas,
)
from parity.ops.base.ggml import Ggml, GgmlFunction, Graph, NoKernel, TracedNode
from parity.ops.base.in_llama import InLlama, Restatement
from parity.ops.base.lab import Experiments, History, Inconclusive, Lab, close, last_passing, require
from parity.ops.base.op import PART, Case, Op, Sizes
from parity.ops.base.part import OpPart
from parity.ops.base.pool import Pool, picks_for, written_out
from parity.ops.base.references import BATCHED_PATHS, PATHS, RECORDED_BUILDS, Reference, build_rank, parse_reference
from parity.ops.base.roles import Operand, Setting, Size
from parity.ops.base.runs import GUARDED, ROOMY, Fault, Finding, Layout, Lead, Outcome
from parity.ops.base.signature import CSignature, neutral_values
from parity.ops.base.soundness import SOUND, Arithmetic, Bound, Coarse, Estimate, Soundness
from parity.ops.base.wording import (
    case_text,
    marked_places,
    position_text,
    setting_words,
    size_text,
    size_words,
    unusual_settings,
    wrong_places,
)
from parity.words import axis_noun
