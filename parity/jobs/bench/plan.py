"""Which builds and kernels a benchmark times."""

from dataclasses import dataclass

from parity.errors import ParityError
from parity.jobs.bench.options import Options
from parity.native.targets import all_rows, best_isa
from parity.ops.base import InLlama
from parity.subjects.ggml_files import exported_functions
from parity.subjects.kernel import Kernel
from parity.subjects.library import Build
from parity.subjects.lineup import Lineup, find_lineup
from parity.subjects.manifest import Manifest

NOT_NATIVE = "this CPU cannot run it, and emulated or modelled builds are never timed"


@dataclass(frozen=True)
class Timed:
    build: Build
    kernels: list[Kernel]
    exported: list[Kernel]  # whether selected or not; its quantizers are among them


@dataclass(frozen=True)
class Plan:
    manifest: Manifest
    timed: list[Timed]
    not_measured: dict[str, str]  # a build, and why


def _names(kernel: Kernel) -> str:
    return f"{kernel.name} {kernel.op}".lower()


def _timed(lineup: Lineup, build: Build, options: Options) -> Timed:
    assert build.path
    exports = exported_functions(build.path)
    exported = [
        kernel for kernel in lineup.kernels if InLlama.of(kernel.op).rate_unit and exports.issuperset(kernel.symbols)
    ]
    selected = [kernel for kernel in exported if options.selection.takes(kernel.name, str(kernel.op))]
    # Scalar twins take minutes, so they are timed only for a word of -k that chose no other kernel.
    vector = [kernel for kernel in selected if "all" not in kernel.scalar_in]
    words = [word for word in options.selection.words if not any(word in _names(kernel) for kernel in vector)]
    chosen = [kernel for kernel in selected if kernel in vector or any(word in _names(kernel) for word in words)]
    return Timed(build, chosen or selected, exported)


def make_plan(options: Options) -> Plan:
    lineup = find_lineup(options.manifest, options.libraries)
    timeable = (kernel for kernel in lineup.kernels if InLlama.of(kernel.op).rate_unit)
    options.selection.require_matches(name for kernel in timeable for name in (kernel.name, str(kernel.op)))
    ours = not lineup.libraries
    wanted = lineup.known(options.isas, "--isa") or ([best_isa().name] if ours else lineup.labels)
    plan = Plan(lineup.manifest, [], {})
    for label in dict.fromkeys([*lineup.labels, *wanted]):
        if ours and not all_rows()[label].is_native:
            plan.not_measured[label] = NOT_NATIVE
        elif label not in wanted:
            plan.not_measured[label] = "not asked for with --isa"
        elif (build := lineup.build(label)).ran != "native":
            plan.not_measured[label] = build.why_skipped or NOT_NATIVE
        elif (timed := _timed(lineup, build, options)).kernels:
            plan.timed.append(timed)
        else:
            plan.not_measured[label] = "it has no kernel that matches -k"
    if not plan.timed:
        reasons = "".join(f"\n  {label}: not measured; {plan.not_measured[label]}" for label in wanted)
        raise ParityError(f"Nothing was timed.{reasons}")
    return plan
