"""A worker for a WebAssembly module: python -m parity.native.wasm_worker MODULE CHANNEL

It answers the requests of `process.py`. An address is an offset into the module's memory, and a function is a small
number. Buffers and their guards are mapped over pages that are added to that memory, so an access outside them traps.
A trap ends the worker with the signal that native code would have got.
"""

import math
import mmap
import os
import resource
import signal
import socket
import struct
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import cffi
import numpy as np
import wasmtime

from parity.arrays import Array
from parity.native.call_table import AXES, DESCRIPTION, HEADER, MOST_ARGUMENTS, SLOT_BYTES
from parity.native.wasm_module import PAGE_BYTES, Module, Unloadable

ADDRESSES = 1 << 32  # wasmtime reserves them all at once, so the memory never moves
# Some allocators take all the memory that there is as their heap, mark its end, and fill it from the start. So buffers
# lie well past the start, and the last page is never one of them.
OWN_HEAP_BYTES = 1 << 29
MAP_FIXED = 0x10
LIBC, MODULE = 1, 2  # handles
ANNOUNCED_FUNCTIONS = ("dlopen", "dlsym", "dlerror", "mmap", "mprotect")
SIGNALS: dict[wasmtime.TrapCode | None, signal.Signals] = {
    wasmtime.TrapCode.UNREACHABLE: signal.SIGABRT,  # which is what abort() and a failed assertion compile to
    wasmtime.TrapCode.INTEGER_DIVISION_BY_ZERO: signal.SIGFPE,
    wasmtime.TrapCode.INTEGER_OVERFLOW: signal.SIGFPE,
    wasmtime.TrapCode.BAD_CONVERSION_TO_INTEGER: signal.SIGFPE,
}

ffi = cffi.FFI()
ffi.cdef("void *mmap(void *, size_t, int, int, int, long); int mprotect(void *, size_t, int);")
host: Any = ffi.dlopen(None)


class System:
    """The C library's functions that a worker is asked for, in the module's addresses."""

    def __init__(self, path: Path) -> None:
        self.module, self._why_not = None, ""
        try:
            self.module = Module(path)
            self._store, self._memory = self.module.store, self.module.memory
        except (wasmtime.WasmtimeError, wasmtime.Trap, Unloadable) as error:  # dlopen reports it, in memory of our own
            self._store, self._why_not = wasmtime.Store(), " ".join(str(error).split())
            self._memory = wasmtime.Memory(self._store, wasmtime.MemoryType(wasmtime.Limits(1, None)))
        self._grow(OWN_HEAP_BYTES)
        self._base = ffi.cast("char *", ffi.from_buffer(self._memory.get_buffer_ptr(self._store)))
        self.bytes = memoryview(ffi.buffer(self._base, ADDRESSES))
        self._unmapped: dict[int, list[int]] = defaultdict(list)  # by size
        names = (*ANNOUNCED_FUNCTIONS, "memcpy", "strlen", "munmap", "setrlimit")
        self._own = {name: number for number, name in enumerate(names, 1)}
        self.functions: list[Callable[..., int] | str] = ["", *(getattr(self, name) for name in names)]

    def _grow(self, size: int) -> int:
        return self._memory.grow(self._store, math.ceil(size / PAGE_BYTES) + 1) * PAGE_BYTES

    def dlopen(self, path: int, _mode: int) -> int:
        if not path:
            return LIBC
        return MODULE if self.module else 0

    def dlsym(self, handle: int, name: int) -> int:
        text = os.fsdecode(ffi.string(self._base + name))
        if handle == LIBC:
            return self._own.get(text, 0)
        if not (self.module and self.module.function(text)):
            return 0
        self.functions.append(text)
        return len(self.functions) - 1

    def dlerror(self) -> int:
        text = self._why_not.encode()
        address = self._grow(len(text) + 1)
        self.bytes[address : address + len(text)] = text
        return address

    def mmap(self, _hint: int, size: int, protection: int, flags: int, descriptor: int, offset: int) -> int:
        try:
            address = self._unmapped[size].pop() if self._unmapped[size] else self._grow(size)
        except wasmtime.WasmtimeError:
            return -1
        host.mmap(self._base + address, size, protection, flags | MAP_FIXED, descriptor, offset)
        return address

    def munmap(self, address: int, size: int) -> int:
        host.mmap(self._base + address, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_FIXED, -1, 0)
        self._unmapped[size].append(address)
        return 0

    def mprotect(self, address: int, size: int, protection: int) -> int:
        return int(host.mprotect(self._base + address, size, protection))

    def memcpy(self, to: int, source: int, size: int) -> int:
        ffi.memmove(self._base + to, self._base + source, size)
        return to

    def strlen(self, address: int) -> int:
        return len(ffi.string(self._base + address))

    def setrlimit(self, which: int, limits: int) -> int:
        resource.setrlimit(which, struct.unpack_from("2q", self.bytes, limits))
        return 0


def _end_by(number: signal.Signals, why: str) -> NoReturn:
    print(why, file=sys.stderr)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    raise SystemExit(1)


def answer(system: System, request: bytes) -> int:
    """Gives the result of a single call. There are no threads, so the calls that would share them come in turn."""
    number, seconds, _threads, repeats, padded, *shape, arrays, descriptions, results = HEADER.unpack_from(request)
    signature, function = padded.rstrip(b"\0").decode(), system.functions[number]
    constants = np.frombuffer(request, np.int64, len(signature) - 1, HEADER.size)
    if not isinstance(function, str):
        return int(function(*constants.tolist()))
    assert system.module
    arguments: list[Array] = [np.ndarray(shape, np.int64, constant, 0, [0] * AXES) for constant in constants[:, None]]
    for index in range(arrays):
        position, address, *strides = DESCRIPTION.unpack_from(system.bytes, descriptions + index * DESCRIPTION.size)
        arguments[position] = np.ndarray(
            shape, np.int64, system.bytes, address, [SLOT_BYTES * stride for stride in strides]
        )
    signal.alarm(seconds)
    for _ in range(repeats):
        returned = system.module.call(function, signature, arguments, math.prod(shape))
    signal.alarm(0)
    if results:
        np.ndarray(returned.shape, np.int64, system.bytes, results)[:] = returned
    return int(returned[0]) if len(returned) else 0


def serve(path: Path, channel: socket.socket) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    system, requests = System(path), channel.makefile("rb")
    channel.sendall(struct.pack("5q", *range(1, len(ANNOUNCED_FUNCTIONS) + 1)))
    try:
        while request := requests.read(HEADER.size + SLOT_BYTES * MOST_ARGUMENTS):
            channel.sendall(struct.pack("4q", 0, 0, 0, answer(system, request)))
    except wasmtime.ExitTrap as leaving:
        os._exit(leaving.code)
    except wasmtime.Trap as trap:
        cause = trap.message.strip().rpartition("wasm trap: ")[2]
        _end_by(SIGNALS.get(trap.trap_code, signal.SIGSEGV), f"wasm trap: {cause}")
    except (wasmtime.WasmtimeError, Unloadable) as error:
        _end_by(signal.SIGABRT, str(error))


if __name__ == "__main__":
    serve(Path(sys.argv[1]), socket.socket(fileno=int(sys.argv[2])))
