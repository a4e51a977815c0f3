"""Times Q4_0 dequantization: our vector code, our scalar code, llama.cpp's and a plain fill, in turns.

    python bench/dequant_study.py [--llama DIR] samples.json
    python bench/dequant_verdicts.py samples.json

It uses the host's best native build, on x86 and on Arm alike, and writes raw samples and hashes only.
"""

import argparse
import hashlib
import os
import tomllib
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from parity.jobs.bench.limits import Machine
from parity.jobs.bench.peer import LlamaPeer, peer_build
from parity.jobs.bench.run import cpu_name
from parity.jobs.bench.stopwatch import alternate
from parity.jobs.bench.timed_kernel import TimedKernel
from parity.jobs.bench.workload import Shape, Workload, parse_shape
from parity.native.targets import best_isa
from parity.overwrite import Output, OutputKind, check_outputs, starts_with, write_output
from parity.reference.llama import find_llama
from parity.report.as_json import json_text
from parity.subjects.library import Library, our_build
from parity.subjects.manifest import OUR_MANIFEST, read_manifest

SAMPLES = OutputKind("a study", starts_with(rb'\{\s*"cpu": .*"build": .*"peer": .*"sizes": '), is_text=True)
PREDICTIONS = Path(__file__).with_name("dequant_predictions.toml")
OUR_SIDES = {"vector": "dequant_q4_0", "scalar": "dequant_q4_0_ref"}


def measure(shape: Shape, isa: str, peer: LlamaPeer | None, rounds: int) -> dict[str, Any]:
    kernels = {kernel.name: kernel for kernel in read_manifest(OUR_MANIFEST).kernels}
    workload = Workload(kernels[OUR_SIDES["vector"]].op, shape)
    sides, outputs = {}, {}
    with ExitStack() as cleanup:
        for name, symbol in OUR_SIDES.items():
            ours = TimedKernel(cleanup.enter_context(closing(Library(our_build(isa)))), kernels[symbol], workload)
            sides[name], outputs[name] = ours.side, ours.output(ours.side)
        if peer:
            theirs = peer.function(workload)
            sides["llama.cpp"], outputs["llama.cpp"] = theirs.side, theirs.output(theirs.side)
        machine = Machine(isa)
        cleanup.enter_context(machine.worker)
        if fill := machine.memory("fill", 4 * workload.work):
            sides["fill"] = fill
        alternate(list(sides.values()), rounds)
    return {
        "shape": str(shape),
        "weights": workload.work,
        "cpu_seconds": {name: side.timing.cpu_seconds for name, side in sides.items()},
        "output_sha256": {name: hashlib.sha256(output.data).hexdigest() for name, output in outputs.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("samples", type=Path, help="the JSON file to write")
    parser.add_argument("--llama", type=Path)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--shapes", nargs="+", default=tomllib.loads(PREDICTIONS.read_text())["shapes"])
    arguments, isa = parser.parse_args(), best_isa().name
    output = Output("samples", arguments.samples, SAMPLES)
    check_outputs([output])
    peer = LlamaPeer(peer_build(find_llama(arguments.llama), isa, None)) if arguments.llama else None
    sizes = [measure(parse_shape(shape), isa, peer, arguments.rounds) for shape in arguments.shapes]
    setting = {"cpu": cpu_name(), "build": isa, "peer": peer and peer.description, "load": os.getloadavg()[0]}
    write_output(output, json_text({**setting, "sizes": sizes}))


if __name__ == "__main__":
    main()
