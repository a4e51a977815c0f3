"""A build under test: where its library is, how it runs here, and the worker that holds it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from parity.errors import ParityError, nearest
from parity.native import targets
from parity.native.compile import kernel_library
from parity.native.elf import read_elf
from parity.native.line_coverage import LineCoverage
from parity.native.line_watch import LineWatch
from parity.native.process import Crash, LoadError, Worker
from parity.native.targets import Ran, Runtime, Unavailable
from parity.subjects.ggml_files import base_library_of, exported_functions, ggml_runtime, is_ggml, labelled_runtime
from parity.subjects.signature import Call

DEFAULT_TIMEOUT = 5.0
EMULATION_SLOWDOWN = 10
MEMORY_VARIABLE, DEFAULT_MEMORY = "PARITY_KERNEL_MEMORY", "2048"  # MiB
NO_TILES = "Linux refuses this process the AMX tile registers (arch_prctl), as some sandboxes do"
ON_LOAD = "loading its library leaves the whole process with {}, as linking with -ffast-math does; the check undid that"


class CrashOnLoad(ParityError):
    pass


@dataclass(frozen=True)
class Build:
    label: str
    path: Path | None = None  # None if it cannot run here
    runtime: Runtime = Runtime()  # noqa: RUF009
    ran: Ran | None = None
    why_skipped: str = ""
    packages: tuple[str, ...] = ()  # what would let it run

    @property
    def install_line(self) -> str | None:
        return targets.install_line(self.packages) if self.packages else None


def _skipped(label: str, why: Unavailable) -> Build:
    return Build(label, why_skipped=why.reason, packages=why.packages)


def _native_tiles(runtime: Runtime, isa: targets.Isa) -> Runtime:
    """Returns the runtime, or raises Unavailable if the ISA needs AMX's tiles and Linux refuses them."""
    if isa.needs_tiles and runtime.ran == "native":
        with Worker(runtime) as worker:
            if not _ask_for_tiles(worker):
                raise Unavailable(NO_TILES)
    return runtime


def _ask_for_tiles(worker: Worker) -> bool:
    return worker.call(worker.symbol("syscall"), *targets.ASK_FOR_TILES) == 0


def our_build(label: str) -> Build:
    """Builds our kernels for one ISA, or for its model where the host can neither run nor emulate it."""
    isa = targets.all_rows()[label]
    try:
        if isa.arch == targets.WASM:
            module = kernel_library(isa.entry)
            return Build(label, module, targets.in_wasmtime(module), "wasmtime")
        if isa.model and not isa.is_native:
            runtime = targets.isa_rows()[isa.model].runtime()
            return Build(label, kernel_library(isa.model), runtime, "modelled")
        runtime = _native_tiles(isa.runtime(), isa)
        return Build(label, kernel_library(isa.entry), runtime, runtime.ran)
    except Unavailable as why:
        return _skipped(label, why)


def foreign_build(label: str, path: Path) -> Build:
    """The build for a user's library. A label that names an ISA takes its CPU check. Any other library is run as its
    architecture needs."""
    path = path.absolute()
    arch = read_elf(path).arch
    try:
        if arch == targets.WASM:
            runtime = targets.in_wasmtime(path)
        elif is_ggml(path):
            runtime = labelled_runtime(label, path) or ggml_runtime(path)
        elif isa := targets.row_for(label, arch, read_elf(path).port):
            runtime = targets.trapping() if isa.model and not isa.is_native else _native_tiles(isa.runtime(), isa)
        else:
            runtime = Runtime() if arch == targets.HOST_ARCH else targets.emulated(arch)
    except Unavailable as why:
        return _skipped(label, why)
    is_model = label in targets.isa_rows() and label not in targets.isas()
    return Build(label, path, runtime, "modelled" if is_model else runtime.ran)


def _hide_debuggers(worker: Worker) -> None:
    """Older releases of ggml ignore GGML_NO_BACKTRACE, and start gdb at each failed assertion. That takes seconds, and
    its output hides the message."""
    worker.call(worker.symbol("setenv"), worker.put("name", b"PATH\0"), worker.put_text(os.devnull), 1)


class Library:
    """A build's library, loaded in a worker. The worker starts when it is first needed, and again after a crash."""

    def __init__(self, build: Build, init: Sequence[Call] = (), timeout: float = DEFAULT_TIMEOUT) -> None:
        assert build.path
        self.build, self.path, self.init = build, build.path, init
        self.timeout = timeout * (1 if build.ran == "native" else EMULATION_SLOWDOWN)
        self.warnings: tuple[str, ...] = ()
        self._worker: Worker | None = None
        self._handle = 0
        self.lines: LineCoverage | None = None  # set it before the first call, to learn which lines never run
        self.line_watches: Sequence[LineWatch] = ()  # likewise, for chosen lines
        self._addresses: dict[str, int] = {}

    @property
    def worker(self) -> Worker:
        if self._worker is None or not self._worker.alive:
            self._worker, self._addresses = self._new_worker(), {}
            try:
                self._load(self._worker)
            except Crash as crash:
                advice = " Label the build with its ISA to get a CPU check." if crash.kind == "SIGILL" else ""
                raise CrashOnLoad(f"Loading and initializing {self.path} {crash}.{advice}") from crash
            except ParityError:
                self._worker.close()  # or the next caller would get a library that is only half set up
                raise
        return self._worker

    def _new_worker(self) -> Worker:
        return Worker(self.build.runtime)

    def close(self) -> None:
        if self._worker:
            self._worker.close()

    def most_memory(self) -> int | None:
        mebibytes = os.environ.get(MEMORY_VARIABLE) or DEFAULT_MEMORY
        if not (mebibytes.isdecimal() and int(mebibytes)):
            raise ParityError(f"{MEMORY_VARIABLE} must be a number of MiB, like {DEFAULT_MEMORY}, not {mebibytes!r}.")
        return int(mebibytes) << 20

    def address(self, symbol: str) -> int:
        """The address of a function in the worker, or 0 if the library lacks it."""
        worker = self.worker
        if symbol not in self._addresses:
            self._addresses[symbol] = worker.symbol(symbol, self._handle)
        return self._addresses[symbol]

    def text_from(self, symbol: str) -> str:
        """The string that a function of no arguments returns."""
        try:
            return self.worker.read_text(self.worker.call(self.address(symbol))) if self.address(symbol) else ""
        except Crash as crash:
            raise ParityError(f"{symbol} must return a string, but it {crash}.") from crash

    def _load(self, worker: Worker) -> None:
        worker.most_memory = self.most_memory()
        lacks_tiles = self.build.ran == "native" and targets.host_has_tiles() and not _ask_for_tiles(worker)
        try:
            if base := base_library_of(self.path):
                worker.open(base)
            self._handle = worker.open(self.path)
        except LoadError as error:
            why = self._undefined_symbols(worker) if "undefined symbol" in str(error) else error
            raise ParityError(f"Cannot load {self.path}: {why}") from error
        if is_ggml(self.path):
            _hide_debuggers(worker)
        float_mode, structs = worker.float_mode, count()
        for watch in self.line_watches:  # before init, which fills the tables that some ops read
            watch.arm(worker)
        for call in self.init:
            if not self.address(call.symbol):
                advice = nearest(call.symbol, sorted(exported_functions(self.path)))[:200]
                raise ParityError(f"{self.path} does not export the init function {call.symbol!r}. {advice}")
            arguments = call.arguments({}, lambda records: worker.put(f"init struct {next(structs)}", records))
            worker.call_many(self.address(call.symbol), f"q{call.kinds}", arguments, 10 * self.timeout)
            float_mode = float_mode or worker.float_mode
        self.warnings = (ON_LOAD.format(float_mode),) if float_mode else ()
        if lacks_tiles:
            self.warnings += (NO_TILES,)
        if self.lines:
            self.lines.watch(worker, self._handle)

    def _undefined_symbols(self, worker: Worker) -> str:
        """A message that names every symbol that the library needs and nothing defines. dlopen names only the first."""
        elf, scopes = read_elf(self.path), [0]
        for library in (str(self.path), *elf.needed, *(str(self.path.parent / name) for name in elf.needed)):
            with suppress(LoadError):
                scopes.append(worker.open(library, os.RTLD_LAZY))
        missing = [name for name in elf.imports if not any(worker.symbol(name, scope) for scope in scopes)]
        return f"it uses symbols that nothing defines: {', '.join(missing)}. Link in the code that has them."
