"""The declaration of an op. Every job works from it, and nothing outside this package asks which op it has."""

import hashlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np

from parity.arrays import Array, Bytes, with_one_nan
from parity.formats import F32, Format
from parity.inputs.gguf_reader import Tensor
from parity.inputs.noise import Noise
from parity.ops.base import fitting
from parity.ops.base.case import Case, Number, Sizes
from parity.ops.base.causes import Diagnosis
from parity.ops.base.floats import with_hazards
from parity.ops.base.ggml import Ggml, GgmlFunction, Graph, TracedNode
from parity.ops.base.lab import Experiments, Lab
from parity.ops.base.node_faults import NodeFault, declared
from parity.ops.base.pool import Pool, pick_lines
from parity.ops.base.references import Reference
from parity.ops.base.roles import Operand, Setting, Size
from parity.ops.base.soundness import Arithmetic

Formula = Callable[[Case], Array]
Restatement = Callable[[Case], Array]  # hashable, and equal for references that compute alike
WIDEST_VECTOR = 16


def digest_of(settings: Mapping[str, Number], operands: Mapping[str, Array]) -> str:
    """The hash of a case's inputs that dumps store. It must never change."""
    digest = hashlib.sha256(repr(sorted(settings.items())).encode())
    for role, array in sorted(operands.items()):
        digest.update(f"{role} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()[:32]


@dataclass(frozen=True)
class Op:
    """An op on one type. The defaults suit float rows that are mapped one by one."""

    format: Format = F32
    second_format: Format | None = None  # where two operands choose their types apart, and the types differ

    # Its signature
    name: ClassVar[str]  # its section of a manifest
    operands: ClassVar[tuple[Operand, ...]] = (Operand("x"),)
    out: ClassVar[Operand] = Operand("out")
    axes: ClassVar[tuple[str, ...]] = ("rows",)  # those whose lines are computed apart; `k` runs along one line
    sizes: ClassVar[Mapping[str, Size]] = {}
    settings: ClassVar[Mapping[str, Setting]] = {}
    # Several results. Each begins with the outer axes of `out`, along whose last axis they then lie side by side.
    pieces: ClassVar[tuple[Operand, ...]] = ()
    # Roles that give a kernel the same inputs in another form, each with the roles that it can then do without.
    # `in_forms` makes their values. One that is a buffer is also an optional operand, with no neutral value.
    forms: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    formats: ClassVar[tuple[Format, ...]] = (F32,)
    format_key: ClassVar[str | None] = None  # the manifest's key that chooses among them
    second_key: ClassVar[str | None] = None  # and the optional one for `second_format`
    x_formats: ClassVar[tuple[Format, ...]] = ()  # where a kernel may choose how it takes x
    without_out: ClassVar[Literal["overwrites x", "returns"] | None] = "overwrites x"
    # Where a row may be cut between any two blocks: the stretches' outputs lie side by side, or add up.
    along_k: ClassVar[Literal["apart", "summed"] | None] = None
    writes_blocks: ClassVar[bool] = False  # its output is compared as bytes
    updates: ClassVar[str | None] = None  # the operand that `out` holds beforehand
    packs: ClassVar[str | None] = None  # the operand that a kernel may rearrange beforehand
    family: ClassVar[str] = "Decoder ops"  # its heading in the atlas
    rate_unit: ClassVar[str | None] = None  # set if `parity bench` times it

    # Its generated cases
    largest: ClassVar[Mapping[str, int]] = {"rows": 262_144, "k": 65_536}  # by each axis whose size is chosen
    pool_lines: ClassVar[Mapping[str, int]] = {"rows": 7}
    pool_axes: ClassVar[tuple[str, ...]] = ("k",)  # a pool has these at their full length; the others are copied
    # Activations of 8B and 70B models, in the order of `largest`.
    model_shapes: ClassVar[tuple[tuple[int, ...], ...]] = ((1, 4096), (512, 4096), (1, 14336), (67, 28672), (9, 8192))
    # Small sizes of the kinds that models have. A GPU keeps kernels for these alone, and may decline all others.
    device_shapes: ClassVar[tuple[tuple[int, ...], ...]] = ()
    spread: ClassVar[float] = 1  # the size of its ordinary inputs

    # In llama.cpp
    paths: ClassVar[tuple[str, ...]] = ("vec_dot",)
    nodes: ClassVar[tuple[str, ...]] = ()  # ggml's names of the nodes that it computes
    libm: ClassVar[tuple[str, ...]] = ()  # the C library's functions on which its bits depend

    # Its diagnoses
    lab: ClassVar[type[Lab]] = Lab
    experiments: ClassVar[Experiments] = fitting.EXPERIMENTS  # for a wrong kernel
    overrun_experiments: ClassVar[Experiments] = {}  # for one that also reads outside a buffer

    def __str__(self) -> str:
        return f"{self.name} {self.format}" + (f"+{self.second_format}" if self.second_format else "")

    @classmethod
    def variants(cls) -> list[Self]:
        """Those that dumps record."""
        return [cls(fmt) for fmt in cls.formats]

    @classmethod
    def results(cls) -> tuple[Operand, ...]:
        return cls.pieces or (cls.out,)

    def format_of(self, operand: Operand, x_format: Format | None = None) -> Format:
        return operand.format or (self.second_format if operand.second else None) or self.format

    @property
    def out_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8) if self.writes_blocks else self.format_of(self.out).dtype["value"]

    def resolve(self, given: Mapping[str, Number], k: int) -> dict[str, Number]:
        """Every setting, as a kernel receives it: a float is a float32."""
        return {name: type(it.default)(np.float32(given.get(name, it.default))) for name, it in self.settings.items()}

    def implied_sizes(self, settings: Mapping[str, Number]) -> dict[str, int]:
        """Of axes that only an optional operand or the output has."""
        return {}

    def refusal(self, case: Case, x_format: Format | None) -> str | None:
        """Why a kernel that takes x in this format cannot run the case."""
        return None

    @classmethod
    def conflict(cls, said: Collection[str]) -> str | None:
        """What is wrong with a manifest line that has these roles, fixed sizes and settings other than the default."""
        return None

    def role_refusal(self, case: Case, roles: Collection[str]) -> str | None:
        """Why the case cannot be put in the `forms` that are among these roles."""
        return None

    def passed(self, case: Case, x_format: Format | None) -> Mapping[str, Array]:
        """The operands as such a kernel gets them."""
        return case.operands

    def in_forms(self, case: Case, roles: Collection[str]) -> Mapping[str, Array | Number]:
        """What a kernel with these roles gets for those that are `forms`."""
        return {}

    def gathered(self, case: Case, roles: Collection[str], written: Mapping[str, Array]) -> Mapping[str, Array]:
        """The reverse, for pieces that overwrite an operand: what such a kernel has left, in the usual form."""
        return written

    def recast(self, case: Case, roles: Collection[str]) -> Case:
        """A traced node's case as a kernel with these roles can take it, with the same output."""
        return case

    def preparation(self, case: Case, x_format: Format | None = None) -> Case | None:
        """The case of another op whose output is this one's x. By default as llama.cpp prepares it."""
        return None

    def equivalent(self, case: Case) -> Case | None:
        """A case of another op with the same output, for a library that has only that op."""
        return None

    def equivalents(self, case: Case) -> Sequence[Case]:
        """The same where it takes several. `assembled` makes this case's output of theirs."""
        return [other] if (other := self.equivalent(case)) else []

    def assembled(self, case: Case, outputs: Sequence[Array]) -> Array:
        return outputs[0]

    # Cases

    def case(self, name: str, given: Mapping[str, Number] | None = None, /, **operands: Array) -> Case:
        return Case(self, name, operands, given or {})

    def cases(self, noise: Noise) -> Iterator[Case]:
        """The fixed ones. Dumps hold them by name, so a case whose inputs change needs a new name.

        A kernel that lacks a role takes only the cases that do without it, so there must be plain cases too.
        """
        raise NotImplementedError

    def random(self, noise: Noise, sizes: Mapping[str, int]) -> Case:
        """Ordinary values, with no optional operand."""
        required = (it for it in self.operands if not it.optional)
        return self.case("random", **{it.role: noise.floats(*(sizes[axis] for axis in it.axes)) for it in required})

    def is_valid(self, case: Case) -> bool:
        """Of a case that an experiment has changed."""
        indices = (it for it in self.operands if it.points_into)
        return all(case[it.role].max() < case.sizes[str(it.points_into)] for it in indices)

    @property
    def cost(self) -> int:
        """Of each unit of a case's work, in a scalar kernel's multiply-adds."""
        return 16

    @property
    def has_own_pools(self) -> bool:
        """Then cases of other sizes have other values too."""
        return len(self.pool_axes) > 1

    def work(self, sizes: Sizes) -> int:
        return math.prod(sizes[axis] for axis in self.axes) * sizes["k"]

    def fitted(self, sizes: Sizes) -> Sizes:
        """The nearest sizes that go together, where one must divide or exceed another."""
        return sizes

    def k_unit(self, x_format: Format | None) -> int:
        return max(self.format.block_size, x_format.block_size if x_format else 1)

    def tried_settings(self, k: int) -> dict[str, Sequence[Number]]:
        return {name: (it.default, *it.tried) for name, it in self.settings.items()}

    def pool(self, noise: Noise, sizes: Sizes, optional: Collection[str], given: Mapping[str, Number]) -> Case:
        """The lines that large cases are copied from, with each hazard at the start, the middle and the tail."""
        case = self.random(noise, {**self.pool_lines, **sizes})
        if case.x.dtype == np.float32:
            case = case.having(x=with_hazards(case.x, noise, self.format.block_size) * np.float32(self.spread))
        added = (it for it in self.operands if it.role in optional)
        return case.having(**{it.role: noise.floats(*(case.sizes[axis] for axis in it.axes)) * 2 for it in added})

    def enlarge(self, small: Case, sizes: Mapping[str, int], turn: int) -> Pool:
        """Another `turn` gives other values at the same sizes."""
        copied = (axis for axis in self.axes if axis not in self.pool_axes)
        return Pool.of(small, {axis: pick_lines(sizes[axis], small.sizes[axis], turn) for axis in copied})

    def sweeps(self, noise: Noise) -> Iterator[Case]:
        """Generated cases that need more distinct values than a pool has."""
        return iter(())

    def takes_tensor(self, tensor: Tensor) -> bool:
        return False

    def tensor_case(self, name: str, rows: Bytes, tokens: int) -> Case:
        """On rows of a model's tensor."""
        return self.case(name, x=rows)

    def probes(self, case: Case) -> Iterator[dict[str, slice] | Case]:
        """Of a probed case, the parts to run alone, where no value may change, and variants with other values."""
        return iter(())

    def k_step(self, case: Case, x_format: Format | None) -> int:
        """The multiple at which rows may be cut; all of k where a part of a row is no valid input."""
        return self.format.block_size

    @property
    def cut_axes(self) -> tuple[str, ...]:
        """Those besides `k` along which a failing case is cut down, for as long as it `is_valid`."""
        return self.axes

    def with_only(self, case: Case, kept: range) -> Case | None:
        """The case with x made 0 outside `kept`, where that helps to show a fault."""
        return None

    def digest(self, case: Case) -> str:
        """What a dump knows the inputs by."""
        return digest_of(case.settings, case.operands)

    # The function itself

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        """What is right, and how far from it a sound kernel may land. By default for x as llama.cpp takes it."""
        raise NotImplementedError

    @property
    def needs_reference(self) -> bool:
        """Whether it has many right answers, so that its arithmetic can only compare two of them."""
        return False

    def canonical(self, case: Case, output: Array) -> Array:
        """The output with what is not compared made uniform."""
        return with_one_nan(output)

    # llama.cpp

    def ggml_functions(self, path: str) -> Iterator[GgmlFunction]:
        """The exports that may compute it on this path. The first that a build has is the one that it uses."""
        return iter(())

    def ggml_graph(self, case: Case) -> Graph | None:
        return Graph(f"ggml_{self.name}", *(it.role for it in self.operands), *case.settings.values())

    def cpu_only(self, case: Case) -> str | None:
        """Why no other device is held to the case."""
        return None

    def unusual_size(self, case: Case) -> str | None:
        """A size of the case that no model has. A device may refuse it with an assertion, though it accepted the op."""
        return None

    def through(self, ggml: Ggml, path: str, case: Case) -> Array | None:
        """llama.cpp's output; None if the path cannot run the case."""
        return ggml.compute(path, case) if self.ggml_graph(case) else ggml.call(path, case)

    @classmethod
    def of_node(cls, node: TracedNode) -> list[Case]:
        """Their outputs, one after another, are the node's. Raises NoKernel."""
        given = {name: node.float_param(place) for place, name in enumerate(cls.settings)}
        return [node.by_rows(cls(), given, x=node.numbers(0))]

    def node_outputs(self, cases: Sequence[Case], values: Array) -> list[Array]:
        """Each case's output, from all that ggml wrote for them. It lays whole pieces one after another."""
        if not self.pieces:
            return list(values.reshape(len(cases), *cases[0].out_shape))
        (case,) = cases
        ends = np.cumsum([math.prod(case.extents_of(it)) for it in self.pieces])
        return [case.joined(np.split(values.ravel(), ends)[:-1])]

    def node_data(self, cases: Sequence[Case], outputs: Sequence[Array]) -> Array:
        """The reverse."""
        pieces = (piece for case, output in zip(cases, outputs, strict=True) for piece in case.split(output))
        return np.concatenate([piece.ravel() for piece in pieces])

    def libm_of(self, case: Case) -> tuple[str, ...]:
        # llama.cpp has a polynomial for whole vectors, and calls expf only for what is left of a row.
        return tuple(name for name in self.libm if name != "expf" or case.k % WIDEST_VECTOR)

    def restatement(self, reference: Reference, case: Case) -> Restatement | None:
        """NumPy code that gives a pinned reference's bits on any case. The tests hold it to the dumps."""
        return None

    def runs_on(self, reference: Reference, case: Case) -> bool:
        return True

    @property
    def default_paths(self) -> tuple[str, ...]:
        """Those that pass when nothing is named."""
        return "vec_dot", "chunk"

    def passing_paths(self, path: str) -> tuple[str, ...]:
        """Those that pass when `against` names this one."""
        return (path if path in self.paths else "vec_dot",)

    @property
    def is_slow_to_set_up(self) -> bool:
        """Then a dump records it once for the builds that share its code, and not under emulation."""
        return False

    @property
    def why_untimed(self) -> str | None:
        return None

    # Diagnoses

    def misreadings(self, case: Case) -> dict[str, Case]:
        """Its own ways to misuse an operand, each with the case that such a kernel really answers."""
        return {}

    def slips(self) -> Mapping[str, Formula]:
        """Wrong formulas that kernels have, in float64."""
        return {}

    def node_faults(self, cases: Sequence[Case], shape: Sequence[int]) -> Iterator[NodeFault]:
        """What an audit tries in a traced node, which has these cases and this shape."""
        return declared(cases[0])

    def formulas(self) -> Mapping[str, Formula]:
        """Sound ways to write it, to the bit."""
        return {}

    def explain_sound(self, lab: Any) -> Diagnosis | None:
        """Why a kernel that is `rounding` or `approximate` has other bits."""
        return fitting.other_formula(lab)

    def amend(self, lab: Any, found: Diagnosis) -> Diagnosis:
        return found

    def other_types(self, x_format: Format | None) -> Iterator[tuple[str, "Op", Format | None]]:
        """What a manifest line may have been meant to say, as its words, its op and its format of x."""
        return iter(())
