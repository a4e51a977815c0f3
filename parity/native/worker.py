"""The process that foreign code runs in: worker.py CALLS_LIBRARY CHANNEL

The library in `calls/` answers requests, as it does for `runner.c` under QEMU, until one announces a Python job. This
file is run as a script and imports neither NumPy nor the package until a job does, so that a crashed worker is replaced
quickly.
"""

import signal
import sys
from typing import Any, BinaryIO

from cffi import FFI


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
    except (ParityError, OSError) as error:
        send(ParityError(str(error)))
    replies.write(bytes(8))


def serve(library: str, channel: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    ffi = FFI()
    ffi.cdef("int64_t parity_serve(int channel);")
    calls: Any = ffi.dlopen(library)
    seconds = calls.parity_serve(channel)
    with open(channel, "rb", closefd=False) as requests, open(channel, "wb", closefd=False) as replies:
        run_job(requests, replies, seconds)


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
