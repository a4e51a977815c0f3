"""Follows one model through its routes: judges the nodes that the worker sends, and ends in the model's results."""

import hashlib
import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from parity.formats import F32, FORMATS
from parity.inputs.gguf_reader import GgufFile
from parity.inputs.model import open_model
from parity.jobs.audit.recorded import RecordedJudge
from parity.jobs.audit.results import Judged
from parity.jobs.check.checker import Digests
from parity.jobs.check.node_tally import GRAPH_FIXES
from parity.judge.result import UNKNOWN_OP, WHOLE_MODEL, NotChecked, Result
from parity.native.process import Crash
from parity.routes.job import Disagreement, Ran, Refused, Skipped, Started
from parity.routes.plans import Plan
from parity.subjects.backend import crash_cause, last_words
from parity.trace.graph import Node, Tensor
from parity.trace.memory import Memory
from parity.trace.sampler import Running
from parity.verdicts import Verdict
from parity.words import counted, some_of

WHOLE_RESULT = 0  # as a count of tokens: the judge then measures a node's result as one line
FIXES = GRAPH_FIXES | {
    "fusion": "make the fused kernel compute what its nodes do, or leave this sequence unfused",
    "route": "no node was found wrong, so look at the graph, its masks, copies of the cache, and writes outside a dst",
}


def _described(tensor: Tensor) -> str:
    """A tensor's type and shape in ggml's order, and its strides if it is not contiguous."""
    text = f"{tensor.type} {list(tensor.shape[::-1])}"
    if tensor.type not in FORMATS:
        return text
    dense_stride = tensor.format.block_bytes
    lengths = (tensor.shape[3] // tensor.format.block_size, *tensor.shape[2::-1])
    for length, stride in zip(lengths, tensor.strides[::-1], strict=True):
        if length > 1 and stride != dense_stride:
            return f"{text} with nb = {list(tensor.strides[::-1])}"
        dense_stride *= length
    return text


def layout_of(node: Node) -> str:
    sources = [f"src{index} {_described(source)}" for index, source in enumerate(node.sources) if source]
    return ", ".join([*sources, f"dst {_described(node.output)}"])


def _short_hash(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


class ModelTally:
    """One model in one build. It is over at its first fault, since all that follows one is suspect."""

    def __init__(self, passed: Result, on_device: bool) -> None:
        """`passed` is the model's result if nothing fails, without its counts."""
        self._result, self._on_device = passed, on_device
        self._started: Started | None = None
        self._running: Running | None = None
        self._nodes = self._values = 0
        self._skipped: dict[str, list[str]] = defaultdict(list)  # by the reason
        self._unknown: dict[str, str] = {}  # by the name of its result, why an op has no verdict
        self.digests: dict[str, Digests] = defaultdict(dict)  # by the name of a result
        self.is_over = False

    @property
    def _place(self) -> str:
        started = self._started
        return f"on {started.plan.title_of(started.route)}" if started and started.route else "as the model is loaded"

    def add(self, message: object) -> None:
        """Takes one message of the worker."""
        name = self._result.kernel
        self._running = message if isinstance(message, Running) else None
        match message:
            case Started():
                self._start(message)
            case Node():
                self._add_node(message)
            case Ran(is_node_by_node, digest):
                way = "node by node" if is_node_by_node else "in whole graphs"
                self.digests[name][f"{self._place}, {way}"] = digest
            case Skipped(why):
                self._skipped[why].append(f"{name} {self._place}" if self._started and self._started.route else name)
            case Refused(what):
                self._fail("crashed", "refused", f"{what} {self._place}")
            case Disagreement():
                self._add_disagreement(message)

    def add_crash(self, crash: Crash) -> None:
        node = f" in {self._running.op} ({self._running.name})" if self._running else ""
        detail = f"{crash.what}{node} {self._place}: {last_words(crash)}".removesuffix(": ")
        self._fail("crashed", crash_cause(crash), detail, self._running.name if self._running else "")

    def _start(self, started: Started) -> None:
        if self._started is None or self._started.plan.path != started.plan.path:
            self._open(started.plan)
        self._started = started

    def _open(self, plan: Plan) -> None:
        self._model: GgufFile = open_model(plan.path)
        self._memory = Memory(self._model)
        self._judge = RecordedJudge(self._memory, self._on_device)

    def _add_node(self, node: Node) -> None:
        tensors = [tensor for tensor in (*node.sources, node.output) if tensor]
        if unknown_types := [tensor.type for tensor in tensors if tensor.type not in FORMATS]:
            self._add_unknown(node, f"the type {unknown_types[0]} is unsupported")
        else:
            judged = self._judge.judge(0, WHOLE_RESULT, node)
            if judged.verdict == "unchecked":
                self._add_unknown(node, judged.facts[0])
            elif judged.verdict == "right":
                self._nodes += 1
                self._values += math.prod(node.written_shape)
            elif not self._reads_nan(node):  # if it does, an earlier node is at fault, which the logits will show
                self._add_wrong(node, judged)
        self._memory.forget(tensor.storage for tensor in tensors)

    def _reads_nan(self, node: Node) -> bool:
        """Whether a source is NaN or +infinity. A tensor that the node only overwrites does not count."""
        results = (source for source in node.sources if source and source.storage.kind == "omitted")
        read = (source for source in results if source.format is F32 and source.storage is not node.output.storage)
        return any(not (self._memory.values(source) < np.inf).all() for source in read)

    def _add_wrong(self, node: Node, judged: Judged) -> None:
        if judged.cause:
            cause, what = judged.cause.cause, judged.cause.detail
        elif judged.error is None or judged.allowed is None:
            cause, what = "unexplained", "gives NaN or infinite values"
        else:
            cause = "unexplained"
            what = f"has a relative error of {judged.error:.2g}, where rounding explains {judged.allowed:.2g}"
        self._fail(
            "wrong", cause, f"{node.op} ({node.name}) {what}, {self._place}. It has {layout_of(node)}", node.name
        )

    def _add_unknown(self, node: Node, why: str) -> None:
        """Keeps the bits of a node that cannot be judged. They are named after its inputs, so that `compare` holds them
        only to a node with the same ones."""
        assert node.data is not None
        name = f"{node.op} in {self._result.kernel}"
        inputs = (
            source.storage.name.encode()
            if source.storage.kind == "weight" or source.type not in FORMATS
            else self._memory.read(source).tobytes()
            for source in node.sources
            if source
        )
        run = f"{layout_of(node)}, inputs {_short_hash(repr(node.params).encode(), *inputs)}"
        self.digests[name][run] = _short_hash(node.data.tobytes())
        self._unknown.setdefault(name, why)

    def _add_disagreement(self, found: Disagreement) -> None:
        (text, token), worst = min(found.errors), max(found.errors.values())
        size = "are not finite" if math.isinf(worst) else f"are off by up to {worst:.2g}"
        logits = f"the logits of {counted(len(found.errors), 'token')} {size}, from token {token} of text {text} on"
        if math.isfinite(worst):
            logits += f", where rounding explains {found.tolerance:.2g}"
        if found.other_route:
            compared = f"; they are held to {found.other_route}" if math.isfinite(worst) else ""
            self._fail("wrong", "route", f"{self._place}, {logits}{compared}")
        elif found.fused:
            nodes = some_of(f"{node.op} ({node.name})" for node in found.fused)
            what = f"{nodes} are right one by one, but not in one graph: {self._place}, {logits}"
            self._fail("wrong", "fusion", what)
        else:
            self._fail("wrong", "unexplained", f"a second run differs from the first: {self._place}, {logits}")

    def _fail(self, verdict: Verdict, cause: str, detail: str, node: str = "") -> None:
        case = f"{node or cause} {self._place}"
        self._result = replace(self._result, failed_cases={case: verdict})
        self._result = replace(self._result, verdict=verdict, cause=cause, detail=detail, fix=FIXES.get(cause))
        self.is_over = True

    def results(self) -> list[Result]:
        """The model's result, and one for each op in it that could not be judged."""
        result = replace(self._result, cases=self._nodes, values=self._values)
        if not self.is_over and not self.digests.get(result.kernel):
            why = f"not checked: {next(iter(self._skipped))}"
            return [replace(result, ran=None, verdict="skipped", cause="cannot-run-here", detail=why)]
        unjudged = Result("", result.build, result.ran, "unchecked", WHOLE_MODEL, cause=UNKNOWN_OP, needs_bits=False)
        return [
            result,
            *(
                replace(unjudged, kernel=name, detail=why, cases=len(self.digests[name]))
                for name, why in self._unknown.items()
            ),
        ]

    def not_checked(self) -> list[NotChecked]:
        build = self._result.build
        gaps = [NotChecked(build, f"whole graphs, since {why}", tuple(names)) for why, names in self._skipped.items()]
        if self._unknown:
            gaps.append(NotChecked(build, "ops that parity does not know", tuple(self._unknown)))
        return gaps
