"""What a verification found."""

from dataclasses import dataclass, field
from typing import Literal

from parity.judge.result import exit_status_of

Stage = Literal["metadata", "tokenizer", "template", "weights", "graph"]
StageVerdict = Literal["right", "approximate", "wrong", "unchecked", "not applicable", "measured"]


@dataclass(frozen=True)
class Finding:
    """One difference between the GGUF file in llama.cpp and the checkpoint."""

    stage: Stage
    detail: str
    key: str | None = None  # of the GGUF's metadata
    tensor: str | None = None  # the GGUF's name for it
    layer: int | None = None  # the tensor's, or the first in which the graphs differ
    op: str | None = None  # ggml's name, where the departure is narrowed to one
    text: str | None = None  # the shortest one found that the two tokenize differently
    size: float | None = None  # a relative error


@dataclass
class StageReport:
    """A stage fills this in as it goes."""

    summary: str = ""  # what was compared
    findings: list[Finding] = field(default_factory=list)
    approximate: list[Finding] = field(default_factory=list)  # deliberate differences of llama.cpp, which pass
    gaps: list[str] = field(default_factory=list)  # sentences that say what could not be checked
    otherwise: StageVerdict = "right"  # the verdict if it has none of those


@dataclass(frozen=True)
class StageOutcome:
    stage: str
    verdict: StageVerdict
    summary: str  # what was compared


@dataclass(frozen=True)
class TensorError:
    name: str
    type: str
    layer: int | None
    original: str | None  # the checkpoint's name for it; the first, if it has several originals
    transformation: str | None  # what the converter did to the original, in words
    error: float | None  # the length of the difference over that of the original


@dataclass(frozen=True)
class LayerError:
    """How far llama.cpp's graph is from the original in one layer, given the original's input and weights."""

    layer: int | None  # none for the model's output
    error: float | None  # the worst token's relative error, by the L2 norm; none where it is not finite
    allowed: float | None  # the most that float32's rounding explains
    is_wrong: bool


@dataclass(frozen=True)
class Agreement:
    """How near one model's outputs are to another's. An embedding model has only `error`."""

    error: float | None  # the median token's relative error, by the L2 norm
    kl_divergence: float | None = None  # the mean, in nats
    same_top_token: float | None = None  # the share of the positions


@dataclass(frozen=True)
class EndResult:
    tokens: int
    total: Agreement  # the GGUF file in llama.cpp, against the original
    quantization: Agreement | None  # the file against the checkpoint's own weights, both in llama.cpp
    rest: Agreement | None  # the checkpoint's weights in llama.cpp, against the same in transformers


@dataclass(frozen=True)
class Verification:
    model: str
    checkpoint: str  # its folder
    llama: str  # the path of libllama
    stages: tuple[StageOutcome, ...]
    findings: tuple[Finding, ...]  # the faults, in the order of the stages
    approximate: tuple[Finding, ...]  # deliberate differences of llama.cpp, which pass
    unproved: tuple[str, ...]  # why stages could not be checked
    tensors: tuple[TensorError, ...]
    layers: tuple[LayerError, ...]
    result: EndResult | None  # none if that stage could not run
    is_another_model: bool = False  # the checkpoint is not the file's original, so the exit status is 2

    @property
    def exit_status(self) -> int:
        return exit_status_of(bool(self.findings) and not self.is_another_model, self.unproved)
