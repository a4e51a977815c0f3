"""out[token, slot, row] = w[ids[token, slot], row] . x[token, slot % x_rows]

A token's slots share one row of x on the way into its experts, and have one each on the way out.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from parity.arrays import Array, as_bytes
from parity.formats import F32, Format
from parity.inputs.noise import Noise, unit_length
from parity.inputs.real import real_activations
from parity.ops.base import (
    BATCHED_PATHS,
    Arithmetic,
    Case,
    CaseMaker,
    CSignature,
    Diagnosis,
    Diagnostics,
    Extremes,
    HardInput,
    InLlama,
    KnownFaults,
    Lead,
    Number,
    Pool,
    Reference,
    Rewrite,
    Sizes,
)
from parity.ops.base.ggml import PRECISION_HINTS, Ggml, Graph, TracedNode
from parity.ops.base.in_llama import Restatement
from parity.ops.base.op import Op
from parity.ops.base.pool import pick_lines
from parity.ops.base.read_back import OF_OUTPUTS
from parity.ops.base.roles import Operand, Size
from parity.ops.experts import causes, read_back, routing
from parity.ops.experts.causes import ExpertsLab
from parity.ops.experts.products import X_ROLES, ByExpert, RoutedArithmetic, encoded, products_of, scattered
from parity.ops.experts.routing import POOL_EXPERTS
from parity.ops.matmul import InOrder, Matmul, MatmulCases, MatmulSignature
from parity.ops.matmul.lost_inputs import lost_inputs
from parity.ops.matmul.orders.builds import BUILDS

X_AXES = ("tokens", "x_rows", "k")
X_LINES, W_LINES = MatmulCases.pool_lines["tokens"], MatmulCases.pool_lines["rows"]
TILED_TOKENS = 8  # llama.cpp gives an expert with so many to its tiled kernels, and never any to tinyBLAS
# Those of matmul's cases that try the arithmetic. A dump holds equal outputs once, so they cost it little.
MATMUL_CASE_NAMES = (
    "real",
    "blocks-3",
    "blocks-9",
    "ragged",
    "order",
    "weight-scales",
    "extremes",
    "activation-scales",
    "ties",
)


class MulMatId(Op):
    name = "mul_mat_id"
    axes = ("tokens", "rows")
    operands = (
        Operand("w", ("experts", "rows", "k"), None),
        Operand("x", X_AXES),  # in the type that llama.cpp multiplies these weights with
        routing.IDS,
        Operand("x_float", X_AXES, optional=True, passed=False),  # what x was quantized from
    )
    out = Operand("out", ("tokens", "used", "rows"))
    sizes: ClassVar = {
        "experts": routing.EXPERTS,
        "used": Size(),
        "x_rows": Size(otherwise=1, or_else="used"),
    }
    formats = Matmul.formats

    @property
    def plain(self) -> Matmul:
        return Matmul(self.format)

    def format_of(self, operand: Operand, x_format: Format | None = None) -> Format:
        return self.plain.format_of(operand, x_format)

    def is_valid(self, case: Case) -> bool:
        return case.sizes["x_rows"] in (1, case.sizes["used"]) and super().is_valid(case)

    def work(self, sizes: Sizes) -> int:
        """The experts that no token goes to still have to be laid out."""
        return max(sizes["tokens"] * sizes["used"], sizes["experts"]) * sizes["rows"] * sizes["k"]

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        return RoutedArithmetic(case, x_format)


class MulMatIdSignature(CSignature, of=MulMatId):
    op: MulMatId
    format_key = "w"
    x_formats = MatmulSignature.x_formats
    without_out = None
    packs = "w"

    def refusal(self, case: Case, x_format: Format | None) -> str | None:
        return CSignature.of(self.op.plain).refusal(case, x_format)

    def passed(self, case: Case, x_format: Format | None) -> Mapping[str, Array]:
        if x_format is None or x_format is self.op.plain.activations:
            return case.operands
        return {**case.operands, "x": encoded(x_format, case["x_float"])}

    def preparation(self, case: Case, x_format: Format | None = None) -> Case | None:
        return CSignature.of(self.op.plain).preparation(
            case.having(x_float=case["x_float"].reshape(-1, case.k)), x_format
        )

    def equivalents(self, case: Case) -> Sequence[Case]:
        return products_of(case)

    def assembled(self, case: Case, outputs: Sequence[Array]) -> Array:
        return scattered(case, outputs)


class MulMatIdCases(CaseMaker, of=MulMatId):
    op: MulMatId
    # `fitted` turns two rows of x into one for each slot.
    largest: ClassVar = {"experts": 1024, "used": 16, "x_rows": 2, "tokens": 2048, "rows": 16_384, "k": 32_768}
    pool_lines: ClassVar = {"experts": POOL_EXPERTS, "tokens": X_LINES * POOL_EXPERTS, "rows": W_LINES}
    model_shapes = (
        *((128, 8, 1, 1, 768, 2048), (128, 8, 8, 5, 2048, 768)),  # Qwen3 30B
        *((32, 4, 1, 2, 2880, 2880), (8, 2, 2, 1, 4096, 14336)),  # gpt-oss 20B, Mixtral
        *((256, 8, 1, 512, 33, 256), (512, 10, 10, 512, 32, 256)),  # narrow, with DeepSeek's and Qwen3 Next's routing
    )
    device_shapes = ((8, 2, 1, 1, 64, 512), (8, 2, 2, 4, 64, 256), (8, 2, 1, 40, 64, 256))
    cost = 1

    def _routed(self, noise: Noise, name: str, ids: Array, experts: int, x_rows: int, rows: int, k: int) -> Case:
        w = noise.weights(self.op.format, experts * rows, k).reshape(experts, rows, -1)
        x_format = self.op.plain.activations
        x = noise.activations(x_format, len(ids) * x_rows, k).reshape(len(ids), x_rows, k)
        return self.op.case(name, w=w, x=encoded(x_format, x), ids=ids, x_float=x)

    def _borrowed(self, case: Case) -> Case:
        """A matmul's case, as the second of two experts."""
        operands = {"w": np.stack([case["w"][::-1], case["w"]]), "ids": np.ones((case.tokens, 1), np.int32)}
        return replace(case, op=self.op, operands=operands | {role: case[role][:, None] for role in X_ROLES})

    def cases(self, noise: Noise) -> Iterator[Case]:
        yield from (
            self._borrowed(case) for case in CaseMaker.of(self.op.plain).cases(noise) if case.name in MATMUL_CASE_NAMES
        )
        unit, case = unit_length(self.op.format), partial(self._routed, noise)
        for used, x_rows in ((2, 1), (2, 2), (4, 1), (4, 4)):
            # Real activations lose something when they are quantized, which shows whether a kernel does that.
            x = real_activations(2 * x_rows, 2 * unit).reshape(2, x_rows, -1)
            name, ids = f"{'shared' if x_rows == 1 else 'each'}-{used}", routing.even_ids(noise, 2, used, 8)
            yield case(name, ids, 8, x_rows, 8, 2 * unit).having(x=encoded(self.op.plain.activations, x), x_float=x)
        # No expert has more slots than there are tokens: llama.cpp's repacked path has no room for more.
        twice = np.array([[1, 1], [0, 2]], np.int32)
        for name, x_rows in (("shared", 1), ("each", 2)):
            yield case(f"repeated-{name}", twice, 3, x_rows, 8, unit)
        for name, x_rows in (("shared", 1), ("each", 8)):
            ids = routing.uneven_ids(noise, 35, 8, 16)
            yield replace(case(f"uneven-{name}", ids, 16, x_rows, 24, unit * (3 if unit < 256 else 1)), probed=True)

    def random(self, noise: Noise, sizes: Sizes) -> Case:
        sizes = {"experts": 1, "used": 1, "x_rows": 1, **sizes}
        ids = routing.even_ids(noise, sizes["tokens"], sizes["used"], sizes["experts"])
        return self._routed(noise, "random", ids, *(sizes[axis] for axis in ("experts", "x_rows", "rows", "k")))

    def fitted(self, sizes: Sizes) -> Sizes:
        used = sizes["used"]
        return {**sizes, "experts": max(sizes["experts"], used), "x_rows": 1 if sizes["x_rows"] == 1 else used}

    def pool(self, noise: Noise, sizes: Sizes, optional: Collection[str], given: Mapping[str, Number]) -> Case:
        """Each expert has matmul's rows in another order, so a wrong expert gives another value in every row."""
        plain, experts = CaseMaker.of(self.op.plain).pool(noise, sizes, (), given), routing.pool_experts(sizes)
        w = plain["w"][np.add(*np.indices((experts, W_LINES))) % W_LINES]
        x = {role: plain[role].repeat(POOL_EXPERTS, 0)[:, None].repeat(sizes.get("x_rows", 1), 1) for role in X_ROLES}
        return self.op.case("", w=w, ids=routing.pool_ids(X_LINES, sizes), **x)

    def enlarge(self, small: Case, sizes: Mapping[str, int], turn: int) -> Pool:
        ids, lines = routing.generated_ids(sizes, turn), routing.lines_by_slot(X_LINES, sizes["x_rows"])
        picks = {
            "tokens": pick_lines(sizes["tokens"], X_LINES, turn),
            "x_rows": np.arange(sizes["x_rows"]) % lines.shape[1],
            "experts": np.arange(sizes["experts"]) % POOL_EXPERTS,
            "rows": pick_lines(sizes["rows"], W_LINES, turn),
        }
        x = {role: small[role][::POOL_EXPERTS, 0][lines] for role in X_ROLES}
        copied = routing.pool_lines(lines[picks["tokens"]][:, picks["x_rows"]], ids) | {"rows": picks["rows"]}
        return routing.RoutedPool(small, replace(small.having(ids=ids, **x), picks=picks), copied)

    def sweeps(self, noise: Noise) -> Iterator[Case]:
        return map(self._borrowed, CaseMaker.of(self.op.plain).sweeps(noise))

    def probes(self, case: Case) -> Iterator[dict[str, slice] | Case]:
        for tokens, rows in ((1, 24), (2, 7), (9, 17)):
            yield {"tokens": slice(case.tokens - tokens, None), "rows": slice(case.rows - rows, None)}
        # Other ids at the same address show a grouping that is kept from the call before.
        yield {"tokens": slice(9), "rows": slice(17)}

    def k_step(self, case: Case, x_format: Format | None) -> int:
        return CaseMaker.of(self.op.plain).k_step(case, x_format)

    @property
    def cut_axes(self) -> tuple[str, ...]:
        return "experts", "used", "x_rows", *self.op.axes


class MulMatIdExtremes(Extremes, of=MulMatId):
    def hard_inputs(self) -> Sequence[HardInput]:
        return [routing.CROWDED]

    def leads(self, roles: Collection[str]) -> Iterator[Lead]:
        """No single expert has gigabytes of rows."""
        return (lead for lead in super().leads(roles) if lead.axis != "rows")


class MulMatIdInLlama(InLlama, of=MulMatId):
    op: MulMatId
    paths = ("vec_dot", "batch", "repack")
    nodes = ("MUL_MAT_ID",)
    family = "Experts"

    def restatement(self, reference: Reference, case: Case) -> Restatement | None:
        build, path = reference
        is_tiled = path == "batch" and build in BUILDS and self.op.format.name in BUILDS[build].tiled
        in_llama = InLlama.of(self.op.plain)
        few = in_llama.restatement(Reference(build, "vec_dot" if path == "batch" else path), case)
        if isinstance(few, InOrder):  # the repacked path takes one token at a time
            few = replace(few, order=few.order.for_batch(1))
        many = in_llama.restatement(reference, case) if is_tiled else few
        return ByExpert(few, many, TILED_TOKENS) if few and many else None

    def runs_on(self, reference: Reference, case: Case) -> bool:
        return InLlama.of(self.op.plain).runs_on(reference, case) and (
            reference.path != "repack" or case.sizes["experts"] > 1
        )

    def ggml_graph(self, case: Case) -> Graph:
        return Graph("ggml_mul_mat_id", "w", "x_float", "ids")

    def through(self, ggml: Ggml, path: str, case: Case) -> Array | None:
        if path in BATCHED_PATHS:
            return ggml.compute(path, case)
        outputs = [InLlama.of(self.op.plain).through(ggml, path, product) for product in products_of(case)]
        return None if outputs[0] is None else scattered(case, [np.asarray(output) for output in outputs])

    def of_node(self, node: TracedNode) -> list[Case]:
        """The case that a MUL_MAT_ID node computes. Its `x` is still floats."""
        op, x, ids = MulMatId(node.format(0) or F32), node.numbers(1)[0], routing.ids_of(node)
        node.refuse(op.format not in self.op.formats, f"on {op.format}")
        node.ignore(params=PRECISION_HINTS)
        if x.shape[1] > 1:
            x = node.repeated(x, (*ids.shape, x.shape[2]))
        return [op.case("", w=node.blocks(0)[0], x=as_bytes(x), ids=ids, x_float=x)]


class MulMatIdFaults(KnownFaults, of=MulMatId):
    def faults(self, case: Case) -> Iterator[Rewrite]:
        yield from causes.misroutings()
        yield from lost_inputs(case.k)


class MulMatIdDiagnostics(Diagnostics, of=MulMatId):
    op: MulMatId
    lab = ExpertsLab
    experiments = causes.EXPERIMENTS
    read_backs: ClassVar = {"the expert and the row that each slot gets": read_back.routes, **OF_OUTPUTS}
    overrun_experiments = causes.OVERRUN_EXPERIMENTS

    def explain_sound(self, lab: ExpertsLab) -> Diagnosis | None:
        return Diagnostics.of(self.op.plain).explain_sound(lab.plain)

    def amend(self, lab: ExpertsLab, found: Diagnosis) -> Diagnosis:
        return Diagnostics.of(self.op.plain).amend(lab.plain, found)

    def other_types(self, x_format: Format | None) -> Iterator[tuple[str, Op, Format | None]]:
        return (
            (words, replace(self.op, format=op.format), x)
            for words, op, x in Diagnostics.of(self.op.plain).other_types(x_format)
        )
