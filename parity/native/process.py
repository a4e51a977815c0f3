"""Our end of a worker process.

A worker greets with the addresses of dlopen, dlsym, dlerror, mmap and mprotect, then answers one kind of request:
an address, a time limit, a signature and the arguments (`call_table.py`). It replies with what the calls left behind,
and with the result of a single call. Loading and allocating are calls like any other, and buffers and arrays of
arguments are shared memory, so nothing else crosses the socket. An empty signature announces a pickled Python job.

A signature is the result's kind and then the arguments': q (int64 or pointer), i (int32), f (float), d (double),
s (a struct of three words by value, given by its address; it must be the only argument).
"""

import math
import mmap
import os
import pickle
import re
import resource
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, Concatenate, ParamSpec, Self

import _cffi_backend
import numpy as np

from parity.arrays import Array, Bytes, as_bytes
from parity.errors import ParityError
from parity.native.call_table import HEADER, SINGLE_CALL, Argument, CallTable, constants_layout, slot_type
from parity.native.children import ProcessGroup, private_bytes
from parity.native.compile import calls_bindings, helper_library, instruction_model, runner
from parity.native.misconduct import FLOAT_MODES, describe_broken_conventions
from parity.native.targets import Runtime

HERE = Path(__file__).parent
CALLS_SOURCES = tuple(HERE / "calls" / name for name in ("serve.c", "grid.c", "queue.c", "threads.c", "watched_call.S"))
GUARD_BYTES = 1 << 20
PAGE_BYTES = 1 << 16  # a multiple of every page size
ZEROS_BYTES = 1 << 22  # few enough to stay in a cache
MAP_FIXED = 0x10
GRACE_SECONDS = 10
WATCH_SECONDS = 0.05  # between two looks at a worker's memory and output
MOST_OUTPUT_BYTES = 1 << 23
MEMORY_FOR_A_BUFFER = 8  # times its size: enough for 4-bit weights as float32
THREAD_EXIT_SECONDS = 0.25
LARGEST_KEPT_TABLE = 1 << 25
REPLY = struct.Struct("3q8x")  # pthread_create's error, the float mode, broken conventions, then the result
NOT_MODELLED = 174  # the instruction model's exit status
LOST_CHANNEL = 173  # a worker's exit status when it cannot reply
# ggml forks a debugger when it aborts. Python unbuffers C's streams along with its own, so what a kernel prints just
# before it crashes is kept.
WORKER_ENVIRONMENT = {"GGML_NO_BACKTRACE": "1", "PYTHONUNBUFFERED": "1"}
# Rust and older releases of ggml print a long backtrace after the message that matters.
BACKTRACE = re.compile(r"^stack backtrace:\n( .*\n)*(note: Some details.*\n)?|^\S.*\[0x[0-9a-f]+\]\n", re.MULTILINE)

Send = Callable[[object], None]
JobArguments = ParamSpec("JobArguments")
Job = Callable[Concatenate[Send, JobArguments], None]


class Crash(Exception):
    """The worker ended. `kind` is a signal's name, `exit`, `timeout` or `memory`; `output` is its last words."""

    def __init__(self, kind: str, what: str, output: str = "") -> None:
        super().__init__(f"{what}: {output}" if output else what)
        self.kind, self.what, self.output = kind, what, output


class LoadError(Exception):
    """dlopen refused a library."""


class OutOfAddresses(MemoryError):
    """The buffers cannot be laid out, as when they do not fit into the 4 GiB of a WebAssembly module."""


@dataclass(frozen=True)
class Region:
    """Memory that both processes see. In the worker it lies between two guards."""

    address: int
    memory: Bytes
    mapping: mmap.mmap = field(repr=False)
    lead: int = 0  # bytes that only the worker has, before `address`


def _crash(status: int, seconds: int, output: str, has_model: bool) -> Crash:
    if status == -signal.SIGALRM:
        return Crash("timeout", f"did not return within {seconds} s", output)
    if status == LOST_CHANNEL:
        return Crash("exit", "closed a file descriptor that it did not open", output)
    if status == NOT_MODELLED and has_model:
        return Crash("not-modelled", "uses an instruction that this CPU lacks, and our model too", output)
    if status >= 0:
        return Crash("exit", f"called exit({status})", output)
    name = next((known.name for known in signal.Signals if known == -status), f"signal-{-status}")
    return Crash(name, f"ended with {name} ({signal.strsignal(-status)})", output)


def _nameless_file() -> BinaryIO:
    """A temporary file, in memory where the system can: dirty pages of a file on disk get written back, for nothing."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("parity"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def _command(runtime: Runtime) -> list[str]:
    if runtime.module:
        return [sys.executable, "-P", "-m", "parity.native.wasm_worker", str(runtime.module)]
    calls = str(helper_library(*CALLS_SOURCES, arch=runtime.arch))
    if not runtime.qemu_cpu:
        cffi_folder = Path(_cffi_backend.__file__).parent
        return [sys.executable, "-P", "-S", str(HERE / "worker.py"), str(cffi_folder), str(calls_bindings()), calls]
    return [*runtime.emulator, str(runner(runtime.arch)), calls]


class Worker:
    def __init__(self, runtime: Runtime, preload: Path | None = None) -> None:
        self.runtime = runtime
        self.float_mode: str | None = None  # how the last call left it, if it changed it
        self.broken_convention: str | None = None  # what the last call did that the ABI forbids, like "left ..."
        self.most_memory: int | None = None  # that it may allocate, besides what the size of its buffers allows
        self._next_watch = 0.0
        command = _command(runtime)
        self._output = _nameless_file()
        self._shared = _nameless_file()
        self._shared_bytes = 0
        self._regions: dict[str, Region] = {}
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(WATCH_SECONDS)
        environment = {**os.environ, **WORKER_ENVIRONMENT}
        if preload:  # last, since a sanitizer's runtime must come first
            environment["LD_PRELOAD"] = f"{os.environ.get('LD_PRELOAD', '')} {preload}"
        with theirs:
            self._group = ProcessGroup(
                [*command, str(theirs.fileno())],
                stdout=self._output,
                stderr=self._output,
                pass_fds=(theirs.fileno(), self._shared.fileno()),
                env=environment,
            )
        self._child, self._kill = self._group.leader, self._group.end
        greeting = self._exchange(b"", 40, seconds=60)
        self._dlopen, self._dlsym, self._dlerror, self._mmap, self._mprotect = struct.unpack("5q", greeting)
        self._known_threads = self._threads()
        self._emulator_threads = len(self._known_threads) - 1
        self._libc = self.call(self._dlopen, 0, os.RTLD_NOW)
        self._memcpy, self._strlen, self._munmap = map(self.symbol, ("memcpy", "strlen", "munmap"))
        self.call(self.symbol("setrlimit"), resource.RLIMIT_CORE, self.put("symbol", bytes(16)))  # crashes are routine
        if runtime.traps:
            self.open(instruction_model())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def call_all(self) -> int:
        """The address of the function that works through a `CallQueue`."""
        return self.symbol("parity_call_all", self.open(helper_library(*CALLS_SOURCES, arch=self.runtime.arch)))

    @property
    def alive(self) -> bool:
        return self._kill.alive

    def close(self) -> None:
        self._kill()
        for file in (self._channel, self._output, self._shared):
            file.close()

    def _printed(self) -> str:
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - PAGE_BYTES))
        printed = BACKTRACE.sub("", self._output.read(PAGE_BYTES).decode(errors="replace"))
        return "\n".join(printed[-2000:].strip().splitlines()[-12:])

    def _exchange(self, request: bytes, reply_bytes: int, seconds: int) -> bytes:
        if request and self._output.tell():  # what earlier calls printed is no part of this one's crash
            self._output.truncate(self._output.seek(0))
        deadline, reply = time.monotonic() + seconds + GRACE_SECONDS, bytearray(reply_bytes)
        try:
            with suppress(ConnectionError):
                self._transfer(self._channel.send, memoryview(request), deadline)
                self._transfer(self._channel.recv_into, memoryview(reply), deadline)
                return bytes(reply)
            status = self._child.wait(GRACE_SECONDS)
        except (TimeoutError, subprocess.TimeoutExpired):
            status = -signal.SIGALRM
        with self:
            raise _crash(status, seconds, self._printed(), self.runtime.traps)

    def _transfer(self, step: Callable[[memoryview], int], left: memoryview, deadline: float) -> None:
        while left:
            self._watch(deadline)
            had_ended = self._child.returncode is not None
            try:
                if not (count := step(left)):
                    raise ConnectionError
                left = left[count:]
            except TimeoutError:
                if had_ended:  # and a process that it started holds the socket open
                    raise ConnectionError from None
                self._child.poll()

    def _watch(self, deadline: float) -> None:
        """Holds the worker to its limits of time, output and memory."""
        if (now := time.monotonic()) < self._next_watch:
            return
        self._next_watch = now + WATCH_SECONDS
        if now > deadline:
            raise TimeoutError
        if self._output.tell() > MOST_OUTPUT_BYTES:
            self._output.truncate(self._output.seek(0))
        if self.most_memory is None or self._child.returncode is not None:
            return
        most = self.most_memory + MEMORY_FOR_A_BUFFER * sum(len(region.memory) for region in self._regions.values())
        if private_bytes(self._child.pid) > most:
            with self:
                raise Crash(
                    "memory", f"allocated more than the limit of {self.most_memory >> 20:,} MiB", self._printed()
                )

    def stream(
        self, seconds: int, job: Job[JobArguments], *args: JobArguments.args, **kwargs: JobArguments.kwargs
    ) -> Generator[Any, None, None]:
        """Yields what `job(send, ...)` sends, `seconds` apart at most. A job is a native worker's last work."""
        announcement = HEADER.pack(0, seconds, 1, 1, b"", *SINGLE_CALL) + constants_layout("").pack()
        request = announcement + pickle.dumps(sys.path) + pickle.dumps((job, args, kwargs))
        with self:
            while size := int.from_bytes(self._exchange(request, 8, seconds)):
                request, message = b"", pickle.loads(self._exchange(b"", size, seconds))
                if isinstance(message, ParityError):
                    raise ParityError(f"{message}\n{self._printed()}".strip())
                yield message

    def call_many(
        self,
        address: int,
        signature: str,
        arguments: Sequence[Argument],
        seconds: float = 600,
        *,
        threads: int = 1,
        repeats: int = 1,
    ) -> Array:
        """Calls once for each element of the arguments, which broadcast against each other.

        Several `threads` take one index of the first axis each, and start every repeat together. The time limit is
        for all the repeats, and the results are those of the last.
        """
        table = (
            CallTable(signature, arguments) if any(isinstance(argument, np.ndarray) for argument in arguments) else None
        )
        shape = table.shape if table else ()
        if repeats < 1 or threads < 1 or (threads > 1 and shape[:1] != (threads,)):
            raise ValueError(f"Cannot deal calls of shape {shape} to {threads} threads, {repeats} times")
        constants = constants_layout(signature[1:]).pack(*(table.constants if table else arguments))
        limit = math.ceil(seconds)
        fields = (address, limit, threads, repeats, signature.encode())
        if table is None:
            reply = self._ask(HEADER.pack(*fields, *SINGLE_CALL) + constants, limit)
            return np.ndarray((), slot_type(signature[0]), reply, REPLY.size - 8)
        region = self.region("call table", table.size)
        self._ask(HEADER.pack(*fields, *table.write(region.memory, region.address)) + constants, limit)
        results = table.results(region.memory)
        if table.size > LARGEST_KEPT_TABLE:
            region.mapping.madvise(mmap.MADV_REMOVE)  # no call, which would overwrite float_mode
        return results

    def _ask(self, request: bytes, seconds: int) -> bytes:
        reply = self._exchange(request, REPLY.size, seconds)
        thread_error, float_mode, broken = REPLY.unpack(reply)
        if thread_error:
            raise ParityError(f"A worker could not start its threads: {os.strerror(thread_error)}.")
        self.float_mode = FLOAT_MODES.get(float_mode)
        self.broken_convention = describe_broken_conventions(broken, self.runtime.arch) if broken else None
        return reply

    def _threads(self) -> set[str]:
        return {task.name for task in Path(f"/proc/{self._child.pid}/task").iterdir()}

    def threads_alive(self) -> int:
        """1 unless something left a thread running. QEMU's own threads do not count."""
        if not self.alive:
            return 0
        # A thread stays listed for a moment after it is joined, so one that is new gets time to go.
        deadline = time.monotonic() + THREAD_EXIT_SECONDS
        while not (threads := self._threads()) <= self._known_threads and time.monotonic() < deadline:
            time.sleep(0.001)
        self._known_threads = threads
        return len(threads) - self._emulator_threads

    def call(self, address: int, *arguments: int | float, returns: str = "q") -> int:
        """One call with integers, pointers and floats."""
        kinds = "".join("f" if isinstance(argument, float) else "q" for argument in arguments)
        return int(self.call_many(address, returns + kinds, arguments))

    def region(self, name: str, size: int) -> Region:
        """Memory shared with the worker, of at least `size` bytes. A name gets the same region again for as long as
        that is large enough; after that the old one is released."""
        if name not in self._regions or len(self._regions[name].memory) < size or self._regions[name].lead:
            self.release(name)
            size = max(PAGE_BYTES, 1 << size.bit_length())
            descriptor, offset, mapped = self._shared.fileno(), self._shared_bytes, size + 2 * GUARD_BYTES
            self._shared_bytes += mapped
            os.ftruncate(descriptor, self._shared_bytes)
            address = self.call(self._mmap, 0, mapped, 0, mmap.MAP_SHARED, descriptor, offset) + GUARD_BYTES
            if address < GUARD_BYTES and self.runtime.module:
                raise OutOfAddresses(f"A WebAssembly module has no room for another {size:,} bytes")
            if self.call(self._mprotect, address, size, mmap.PROT_READ | mmap.PROT_WRITE, returns="i"):
                raise MemoryError(f"The worker could not map {size} bytes")
            memory = mmap.mmap(descriptor, size, offset=offset + GUARD_BYTES)
            self._regions[name] = Region(address, np.frombuffer(memory, np.uint8), memory)
        return self._regions[name]

    def region_after_zeros(self, name: str, size: int, lead: int, is_all_read: bool) -> Region:
        """A new region of a native worker, before which it finds `lead` bytes of zeros that it may overwrite.

        They are a few megabytes that are mapped again and again. `is_all_read` maps their pages at once.
        """
        self.release(name)
        size, lead = (-(-length // ZEROS_BYTES) * ZEROS_BYTES for length in (size, lead))
        descriptor, offset = self._shared.fileno(), self._shared_bytes
        self._shared_bytes += ZEROS_BYTES + size
        os.ftruncate(descriptor, self._shared_bytes)
        reserved = self.call(self._mmap, 0, lead + size + 2 * GUARD_BYTES, 0, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0)
        if reserved == -1:
            raise OutOfAddresses(f"The worker has no room for {lead:,} bytes of addresses")
        # The file has the zeros first, and then the region's own bytes.
        places = np.arange(0, lead + size, ZEROS_BYTES)
        offsets = offset + (places - lead + ZEROS_BYTES).clip(0)
        flags = mmap.MAP_SHARED | MAP_FIXED | (mmap.MAP_POPULATE if is_all_read else 0)
        access, start = mmap.PROT_READ | mmap.PROT_WRITE, reserved + GUARD_BYTES
        mapped = self.call_many(
            self._mmap, "qqqqqqq", [start + places, ZEROS_BYTES, access, flags, descriptor, offsets]
        )
        memory = mmap.mmap(descriptor, ZEROS_BYTES + size, offset=offset)
        self._regions[name] = Region(start + lead, np.frombuffer(memory, np.uint8)[ZEROS_BYTES:], memory, lead)
        if (mapped == -1).any():
            raise OutOfAddresses(f"The worker could not map {lead:,} bytes of zeros")
        return self._regions[name]

    def release(self, name: str) -> None:
        """Frees the named region, if there is one. Its address is then invalid, and old views of it read zeros."""
        if region := self._regions.pop(name, None):
            region.mapping.madvise(mmap.MADV_REMOVE)  # the pages belong to the file, which outlives any mapping
            if self.alive:
                self.call(
                    self._munmap,
                    region.address - region.lead - GUARD_BYTES,
                    region.lead + len(region.memory) + 2 * GUARD_BYTES,
                )

    def release_larger(self, size: int) -> None:
        for name in [name for name, region in self._regions.items() if region.lead + len(region.memory) > size]:
            self.release(name)

    def put(self, name: str, content: Array | bytes) -> int:
        """Copies into the named region, and gives its address."""
        data = np.frombuffer(content, np.uint8) if isinstance(content, bytes) else as_bytes(content).ravel()
        region = self.region(name, data.size)
        region.memory[: data.size] = data
        return region.address

    def put_text(self, text: str | Path) -> int:
        return self.put("text", os.fsencode(text) + b"\0")

    def read(self, address: int, size: int) -> bytes:
        region = self.region("read", size)
        self.call(self._memcpy, region.address, address, size)
        return region.memory[:size].tobytes()

    def read_text(self, address: int) -> str:
        return self.read(address, self.call(self._strlen, address)).decode(errors="replace")

    def open(self, library: Path | str, mode: int = os.RTLD_NOW) -> int:
        handle = self.call(self._dlopen, self.put_text(library), mode | os.RTLD_LOCAL)
        if not handle:
            raise LoadError(self.read_text(self.call(self._dlerror)))
        return handle

    def symbol(self, name: str, handle: int = 0) -> int:
        """The address in a library or in those that it needs; 0 if absent. Without a handle, in the C library."""
        return self.call(self._dlsym, handle or self._libc, self.put("symbol", os.fsencode(name) + b"\0"))
