"""Builds the pin's `haswell` library with every mutant in it, an unmutated twin, and `test-backend-ops`."""

import json
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from bench.ggml_mutants.code_paths import code_paths
from bench.ggml_mutants.mutants import Mutant, draw
from bench.ggml_mutants.source import compiled_lines, functions_of
from bench.ggml_mutants.switches import NAME_IN_MESSAGE, with_switches
from parity.errors import ParityError
from parity.native.compile import run_tool
from parity.reference.ggml_backend import fetch_source
from parity.reference.install import install, quick_parts

TARGET = "ggml-cpu-haswell"
LIBRARY = f"lib{TARGET}.so"
FLAGS = f"-g1 -w -include {shlex.quote(str(Path(__file__).with_name('switch.h')))}"
KEEP_COMPILED_LINES = ("-E", "-fdirectives-only", "-fno-openmp")  # GCC drops OpenMP's pragmas and loses count of lines
CMAKE_OPTIONS = [
    *(f"-DLLAMA_BUILD_{part}=OFF" for part in ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")),
    *("-DGGML_NATIVE=OFF", "-DGGML_BACKEND_DL=ON", "-DGGML_CPU_ALL_VARIANTS=ON", "-DGGML_CCACHE=OFF"),
    *("-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"),
    *("-DCMAKE_C_COMPILER=gcc", "-DCMAKE_CXX_COMPILER=g++", f"-DCMAKE_C_FLAGS={FLAGS}", f"-DCMAKE_CXX_FLAGS={FLAGS}"),
]


@dataclass(frozen=True)
class Build:
    """`base` and `mutated` each look like a build of llama.cpp."""

    folder: Path

    @property
    def base(self) -> Path:
        return self.folder / "base"

    @property
    def mutated(self) -> Path:
        return self.folder / "mutated"

    @property
    def test_backend_ops(self) -> Path:
        return self.base / "test-backend-ops"

    @property
    def listing(self) -> Path:
        return self.folder / "mutants.json"

    def mutants(self) -> list[Mutant]:
        return msgspec.json.decode(self.listing.read_bytes(), type=list[Mutant])


def make(build: Build, seed: int, jobs: int) -> None:
    original, edited = build.folder / "original", build.folder / "source"
    if not original.exists():
        build.folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=build.folder) as staging:
            fetch_source(Path(staging), suffixes=("",)).rename(original)
    shutil.copytree(original, edited, dirs_exist_ok=True)
    run_tool(["cmake", "-S", str(edited), "-B", str(build.folder / "cmake"), *CMAKE_OPTIONS], "llama.cpp's build files")
    mutants = _compile_mutants(edited / "ggml/src/ggml-cpu", build.folder / "cmake", seed, jobs)

    pin = next(install(names=quick_parts()[:1], quick=True).glob("*/lib*/libllama.so")).parent
    for folder in (build.base, build.mutated):
        shutil.copytree(pin, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("cmake", "pkgconfig"))
        shutil.copytree(pin.with_name("include"), folder / "include", dirs_exist_ok=True)  # for the tiny models
    library = (build.folder / "cmake/bin" / LIBRARY).read_bytes()
    (build.mutated / LIBRARY).write_bytes(library)
    # Both tools load both libraries under one environment, so the base must be deaf to the variables.
    (build.base / LIBRARY).write_bytes(library.replace(b"WITH_MUTANT", b"NEVER_GIVEN"))

    if not build.test_backend_ops.exists():
        command = ["g++", "-O3", "-DNDEBUG", "-std=gnu++17", f"-I{original}/ggml/include"]
        command += [f"{original}/tests/test-backend-ops.cpp", "-o", str(build.test_backend_ops), f"-L{build.base}"]
        run_tool([*command, "-lggml", "-lggml-base", "-pthread", "-Wl,-rpath,$ORIGIN"], "test-backend-ops")
    build.listing.write_bytes(msgspec.json.format(msgspec.json.encode(mutants)))


def _compile_mutants(source: Path, cmake: Path, seed: int, jobs: int) -> list[Mutant]:
    """Draws again for each mutant that does not compile, such as one that uses a name outside its scope."""
    commands = _compiler_commands(cmake)
    files: dict[str, list[bytes]] = {}
    for command in commands:
        files |= compiled_lines(run_tool([*command, *KEEP_COMPILED_LINES], command[-1]), source)
    paths = code_paths([function for file, lines in sorted(files.items()) for function in functions_of(file, lines)])
    originals = {file: (source / file).read_bytes() for file in files}
    checks = [[*command, "-fsyntax-only"] for command in commands]
    rejected: set[Mutant] = set()
    while True:
        mutants = draw(paths, seed, rejected)
        for file, original in originals.items():
            (source / file).write_bytes(with_switches(file, original, mutants))
        broken = _broken_in(checks) or _broken_in([["cmake", "--build", str(cmake), "-t", TARGET, f"-j{jobs}"]])
        if not broken:
            return list(mutants)
        print(f"Drawing again for {', '.join(sorted(broken))}", flush=True)
        rejected |= {mutant for mutant in mutants if mutant.name in broken}


def _compiler_commands(cmake: Path) -> list[list[str]]:
    """For each file of the library. CMake ends each with `-o OBJECT -c FILE`, of which only the file is kept."""
    commands = [shlex.split(entry["command"]) for entry in json.loads((cmake / "compile_commands.json").read_text())]
    return [[*command[:-4], command[-1]] for command in commands if f"/{TARGET}.dir/" in command[-3]]


def _broken_in(commands: list[list[str]]) -> set[str]:
    """Runs compilers, and gives the names of the mutants that their errors mention."""
    broken: set[str] = set()
    for command in commands:
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            if not (names := NAME_IN_MESSAGE.findall(done.stderr)):
                raise ParityError(f"Could not build the mutants:\n{done.stderr[-3000:]}")
            broken.update(names)
    return broken
