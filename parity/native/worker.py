"""The process that foreign code runs in. It calls an address through cffi, many times over, or runs a Python job.

`process.py` describes the protocol, and `runner.c` speaks it under QEMU. This file is run as a script and
imports neither NumPy nor the package until a job does, so that a crashed worker is replaced quickly.
"""

import os
import signal
import struct
import sys
from functools import cache
from typing import Any, BinaryIO

from cffi import FFI

ffi = FFI()
ffi.cdef("""
    typedef struct { int64_t words[3]; } small_struct;
    void *dlopen(const char *, int); void *dlsym(void *, const char *); char *dlerror(void);
    void *mmap(void *, size_t, int, int, int, int64_t); int mprotect(void *, size_t, int);
    int fegetenv(void *); int fesetenv(const void *);
""")
libc: Any = ffi.dlopen(None)
libm: Any = ffi.dlopen("m")

C_TYPES = {"q": "int64_t", "i": "int32_t", "f": "float", "d": "double", "s": "small_struct"}
HEADER = struct.Struct("qqq32s")
SUBNORMAL = sys.float_info.min / 2
NEGLIGIBLE = 2.0**-80
FLUSHES_TO_ZERO, ROUNDS_OTHERWISE = 1, 2
LOST_CHANNEL = 173


@cache
def prototype(signature: str) -> Any:
    return ffi.typeof(f"{C_TYPES[signature[0]]} (*)({', '.join(C_TYPES[kind] for kind in signature[1:]) or 'void'})")


def slots(kinds: str) -> str:
    return "".join("d" if kind in "fd" else "q" for kind in kinds)


def call_all(address: int, count: int, signature: str, payload: bytes) -> list[Any]:
    function: Any = ffi.cast(prototype(signature), address)
    calls = struct.iter_unpack(slots(signature[1:]), payload) if payload else [()] * count
    if signature[1:] == "s":
        return [function(ffi.cast("small_struct *", pointer)[0]) for (pointer,) in calls]
    return [function(*arguments) for arguments in calls]


def float_mode() -> int:
    # By arithmetic, since on x86 fegetround reads only the x87's mode and misses _MM_SET_ROUNDING_MODE.
    return FLUSHES_TO_ZERO * (SUBNORMAL * 1.5 == 0) + ROUNDS_OTHERWISE * (1 + NEGLIGIBLE != 1 - NEGLIGIBLE)


def run_job(requests: BinaryIO, replies: BinaryIO, seconds: int) -> None:
    import pickle

    sys.path[:] = pickle.load(requests)  # the job must find the modules that its sender found
    from parity.errors import ParityError

    def send(message: object) -> None:
        signal.alarm(0)  # a slow reader is no hang
        pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        replies.writelines((len(pickled).to_bytes(8), pickled))
        replies.flush()
        signal.alarm(seconds)

    signal.alarm(seconds)
    job, args, kwargs = pickle.load(requests)
    try:
        job(send, *args, **kwargs)
    except (ParityError, OSError) as error:  # an OSError here is the job's own, and no lost channel
        send(ParityError(str(error)))
    replies.write(bytes(8))


def serve(channel: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    clean_mode = ffi.new("int64_t[64]")
    libm.fegetenv(clean_mode)
    with open(channel, "rb") as requests, open(channel, "wb", closefd=False) as replies:
        loader = (libc.dlopen, libc.dlsym, libc.dlerror, libc.mmap, libc.mprotect)
        replies.write(struct.pack("5q", *(int(ffi.cast("int64_t", function)) for function in loader)))
        replies.flush()
        while header := requests.read(HEADER.size):
            address, count, seconds, padded = HEADER.unpack(header)
            if not padded.strip(b"\0"):
                return run_job(requests, replies, seconds)
            signature = padded.rstrip(b"\0").decode()
            payload = requests.read(8 * count * len(signature[1:]))
            signal.alarm(seconds)  # ends a hung kernel even if the parent is gone
            results = call_all(address, count, signature, payload)
            signal.alarm(0)
            mode = float_mode()
            libm.fesetenv(clean_mode)
            replies.write(struct.pack(f"q{count}{slots(signature[0])}", mode, *results))
            replies.flush()


if __name__ == "__main__":
    try:
        serve(int(sys.argv[1]))
    except OSError:
        os._exit(LOST_CHANNEL)
