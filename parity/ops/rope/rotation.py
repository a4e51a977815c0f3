"""What every kind of rope has: its settings, its arithmetic, its causes and its node in ggml."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import ClassVar

import numpy as np

from parity.arrays import Array
from parity.formats import Format
from parity.inputs.noise import Noise
from parity.ops.base import (
    Arithmetic,
    Case,
    CaseMaker,
    CSignature,
    Diagnosis,
    Diagnostics,
    Extremes,
    Graph,
    InLlama,
    KnownFaults,
    Lab,
    Lead,
    Number,
    Rewrite,
    Sizes,
    TracedNode,
    last_passing,
    marked_places,
    misreadings,
    wrong_formulas,
)
from parity.ops.base.op import Op, digest_of
from parity.ops.base.read_back import IN_ONE_PATH, OF_OUTPUTS
from parity.ops.base.roles import Operand, Setting
from parity.ops.rope.arithmetic import Mistake, estimate
from parity.ops.rope.formulas import usual_formulas
from parity.ops.rope.pairs import pair_count
from parity.ops.rope.read_back import angles_and_gains, sections

POOL_POSITIONS = np.array([1, 0, 1_048_576, 2049, 32_768, 65_537, 200_000, 4097, 777_777, 131_072, 45], np.int32)
FACTORS = Operand("factors", ("pairs",), optional=True, neutral=1)
TRUNCATIONS: dict[Number, str] = {
    0: "leaves the ends of YaRN's ramp fractional (truncate = 0)",
    1: "rounds the ends of YaRN's ramp to whole pairs (truncate = 1)",
}
DIMS = Setting(0, usual=(0,), meanings={0: "rotates the whole head"})
OFFSET = Setting(0, usual=(0,), meanings={0: "rotates from element 0, whatever the offset"}, on_request=True)
YARN = ("ext_factor", "n_ctx_orig", "beta_fast", "beta_slow")
# Dump format 1 knows a case by its settings, but leaves these out while they are at their defaults.
OPTIONAL_IN_DIGEST = (*YARN, "truncate", "offset", "n_past", "table_rows")
# Those that decide the angles and their magnitude.
ANGLE_SETTINGS = {
    "freq_base": Setting(10000.0, usual=(1e4, 1e5, 5e5, 1e6), tried=(5e5, 1e6), nudge=0.05),
    "freq_scale": Setting(1.0, usual=(1.0,), tried=(1.0, 0.25)),
    "attn_factor": Setting(1.0, usual=(1.0,), tried=(1.0, 1.1)),
    "ext_factor": Setting(
        0.0, usual=(0.0,), tried=(1.0, 1.0, 1.0, 0.5), meanings={0: "leaves out YaRN (ext_factor 0)"}, on_request=True
    ),
    "n_ctx_orig": Setting(4096, usual=(4096,), tried=(256, 32768), on_request=True),
    "beta_fast": Setting(32.0, usual=(32.0,), tried=(32.0, 16.0), on_request=True),
    "beta_slow": Setting(1.0, usual=(1.0,), tried=(1.0, 2.0), on_request=True),
    "truncate": Setting(
        1, usual=(0, 1), tried=(0,), meanings=TRUNCATIONS, is_flag=True, on_request=True, only_with=YARN
    ),
}
# As Qwen2.5, DeepSeek-V3 and gpt-oss stretch their contexts.
YARNS: dict[str, dict[str, Number]] = {
    "by-4": {"ext_factor": 1, "freq_base": 1e6, "freq_scale": 1 / 4, "n_ctx_orig": 32768},
    "by-40": {"ext_factor": 1, "freq_scale": 1 / 40},
    "by-32": {"ext_factor": 1, "freq_base": 150_000, "freq_scale": 1 / 32},
}
SUDDEN_ERROR = 16  # times the bound; an error that grows with the position passes it by far less
NOT_TRUNCATED_PARAMETER, OFFSET_PARAMETER = 3, 15


def _first_wrong_position(lab: Lab) -> Diagnosis | None:
    """One token that is wrong, at lower and lower positions."""
    token = int(marked_places(lab.case, lab.bad)[1]["tokens"][0])
    alone = lab.case.take(tokens=slice(token, token + 1))

    def is_right_at(position: int) -> bool:
        output = lab.kernel.attempt(case := alone.having(positions=np.minimum(alone["positions"], position)))
        return output is not None and lab.explains(case, output)

    failing = int(alone["positions"].max())
    if failing < 64 or is_right_at(failing) or not all(map(is_right_at, (1, 7, 45))):
        return None
    last = last_passing(is_right_at, 45, failing)
    # A small fault in the angle outgrows the bound somewhere too, and such a kernel is wrong in no sudden way.
    if _is_nearly_right(lab, alone.having(positions=np.minimum(alone["positions"], last + 1))):
        return None
    return Diagnosis("position-limit", f"the same head is right at position {last:,}, and wrong at {last + 1:,}")


def _is_nearly_right(lab: Lab, case: Case) -> bool:
    output, bound = lab.kernel.attempt(case), estimate(case).bounds[-1]
    return output is not None and bool((np.abs(output - bound.exact) <= SUDDEN_ERROR * bound.allowed).all())


def _with_frequencies_of_whole_head(case: Case) -> Case:
    return case.having(freq_base=case.settings["freq_base"] ** (2 * pair_count(case.settings) / case.k))


def _rotated_in_order(order: Array, case: Case) -> Array:
    """The output if each head's elements are put in this order, rotated, and put back."""
    return estimate(case.having(x=case.x[..., order])).value[..., order.argsort()]


class Rotation(Op):
    axes: ClassVar[tuple[str, ...]] = ("tokens", "heads")
    out = Operand("out", (*axes, "k"))

    def resolve(self, given: Mapping[str, Number], k: int) -> dict[str, Number]:
        return super().resolve({**given, "dims": given.get("dims") or k - given.get("offset", 0)}, k)

    def implied_sizes(self, case: Case) -> dict[str, int]:
        return {"pairs": pair_count(case.settings)}

    def digest(self, case: Case) -> str:
        defaults = {(name, self.settings[name].default) for name in OPTIONAL_IN_DIGEST if name in self.settings}
        return digest_of(dict(case.settings.items() - defaults), case.operands)

    def is_valid(self, case: Case) -> bool:
        pairs = pair_count(case.settings)
        return pairs > 0 and case.settings["offset"] + 2 * pairs <= case.k

    def arithmetic(self, case: Case, x_format: Format | None = None) -> Arithmetic:
        return estimate(case)


class RotationSignature(CSignature, of=Rotation):
    def conflict(self, said: Collection[str]) -> str | None:
        return "'offset' needs 'dims', in args or as a key." if "offset" in said and "dims" not in said else None


class RotationCases(CaseMaker, of=Rotation):
    largest: ClassVar = {"tokens": 2048, "heads": 128, "k": 512}
    pool_lines: ClassVar = {"tokens": len(POOL_POSITIONS), "heads": 3}

    def k_unit(self, x_format: Format | None) -> int:
        return 2

    def tried_settings(self, k: int) -> dict[str, Sequence[Number]]:
        parts = (0, 0, k // 4 * 2, k // 8 * 2)
        return super().tried_settings(k) | {"dims": parts, "offset": parts}

    def pool_positions(self, given: Mapping[str, Number]) -> Array:
        return POOL_POSITIONS

    def pool(self, noise: Noise, sizes: Sizes, optional: Collection[str], given: Mapping[str, Number]) -> Case:
        pairs = max(pair_count(self.op.resolve(given, sizes["k"])), 1)
        case = super().pool(noise, sizes, (), given).having(positions=self.pool_positions(given))
        return case.having(factors=1 + 7 * np.abs(noise.floats(pairs))) if optional else case

    def k_step(self, case: Case, x_format: Format | None) -> int:
        return case.k


class RotationExtremes(Extremes, of=Rotation):
    def leads(self, roles: Collection[str]) -> Iterator[Lead]:
        if "n_past" not in roles:  # earlier tokens would change the positions
            yield self.lead_on("tokens")


class RotationInLlama(InLlama, of=Rotation):
    libm = ("sinf", "cosf", "powf", "logf")

    def libm_of(self, case: Case) -> tuple[str, ...]:
        return tuple(name for name in self.libm if name != "logf" or case.settings["ext_factor"])


class RotationFaults(KnownFaults, of=Rotation):
    def own_faults(self, case: Case) -> Iterator[Rewrite]:
        yield from misreadings(
            {
                "rotates the other way": lambda case: case.having(positions=-case["positions"]),
                "turns every token by the first one's position": lambda case: case.having(
                    positions=np.broadcast_to(case["positions"][..., :1], case["positions"].shape)
                ),
            }
        )
        yield from misreadings(
            {
                "takes its frequencies from the whole head, not from dims: "
                "as if freq_base were freq_base^(dims / k)": _with_frequencies_of_whole_head,
            },
            "setting",
        )
        # Each has its own bound, since no one tolerance suits both near and far positions.
        yield from wrong_formulas({wrong.value: partial(estimate, mistake=wrong) for wrong in Mistake}, in_audit=False)
        yield from usual_formulas()
        if case.k % 2 == 0 and not self.op.pieces:
            # The GGUF converter reorders the rows of Q and K, so an engine may have weights of the other order.
            evens_first = np.arange(case.k).reshape(-1, 2).T.ravel()
            for order, words in (
                (evens_first, "the even ones first"),
                (evens_first.argsort(), "its halves interleaved"),
            ):
                detail = f"pairs a head's elements as if they lay in another order, with {words}"
                yield Rewrite("model", "layout", detail, partial(_rotated_in_order, order))


class RotationDiagnostics(Diagnostics, of=Rotation):
    read_backs: ClassVar = {
        "the position that each pair takes": sections,
        "the position": _first_wrong_position,
        **IN_ONE_PATH,
        "each pair's angle and gain": angles_and_gains,
        **OF_OUTPUTS,
    }


def rope_graph(case: Case, builder: str, *leading: Graph | str | Number | bytes) -> Graph:
    """The setters are newer than the builders, so only a case that needs one calls it."""
    names = ("mode", "n_ctx_orig", "freq_base", "freq_scale", "ext_factor", "attn_factor", "beta_fast", "beta_slow")
    graph = Graph(builder, *leading, *(case.settings[name] for name in names))
    if offset := case.settings["offset"]:
        graph.then("ggml_rope_set_offset", offset)
    return graph if case.settings["truncate"] else graph.then("ggml_rope_set_truncate", 0)


def cases_of_node(op: Op, node: TracedNode, positions: Array, **given: Number) -> Iterator[Case]:
    base, scale, yarn, attn_factor, beta_fast, beta_slow = map(node.float_param, range(5, 11))
    given |= {"dims": node.int_param(1), "mode": node.int_param(2), "offset": node.int_param(OFFSET_PARAMETER)}
    given |= {"freq_base": base, "freq_scale": scale, "attn_factor": attn_factor}
    if yarn:  # otherwise these change nothing, and would only make a kernel refuse the node
        given |= {"ext_factor": yarn, "n_ctx_orig": node.int_param(4), "beta_fast": beta_fast, "beta_slow": beta_slow}
        given["truncate"] = int(not node.int_param(NOT_TRUNCATED_PARAMETER))
    else:
        node.ignore(params=(NOT_TRUNCATED_PARAMETER, 4))
    others, pairs = {"positions": positions}, pair_count(given)
    node.refuse(not pairs, "of no elements")
    if node.format(2):
        others["factors"] = node.numbers(2).ravel()[:pairs]
        node.refuse(len(others["factors"]) < pairs, "with fewer factors than pairs")
    return (op.case("", given, x=x, **others) for x in node.numbers(0))
