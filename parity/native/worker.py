"""The process that foreign code runs in: python -S worker.py CFFI_FOLDER BINDINGS CALLS_LIBRARY CHANNEL

The library in `calls/` answers requests, as it does for `runner.c` under QEMU, until one announces a Python job. This
file is run as a script and imports only cffi's backend until a job needs more, so that a crashed worker is replaced
quickly.
"""

import _signal  # type: ignore[import-not-found]  # `signal` imports enum, which is a fifth of the start
import sys
from io import BufferedReader, BufferedWriter


def run_job(requests: BufferedReader, replies: BufferedWriter, seconds: int) -> None:
    """Runs the pickled job in `requests` and pickles its messages to `replies`. The process ends if the job sends
    nothing for `seconds`."""
    import pickle
    import signal
    import site

    site.main()
    sys.path[:] = pickle.load(requests)  # the job must find the modules that its sender found
    from parity.errors import ParityError
    from parity.native.startup import quick_imports

    def send(message: object) -> None:
        signal.alarm(0)  # a slow reader is no hang
        pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        replies.writelines((len(pickled).to_bytes(8), pickled))
        replies.flush()
        signal.alarm(seconds)

    signal.alarm(seconds)
    with quick_imports():
        job, args, kwargs = pickle.load(requests)
    try:
        job(send, *args, **kwargs)
    except (ParityError, OSError) as error:
        send(ParityError(str(error)))
    replies.write(bytes(8))


def serve(cffi_folder: str, bindings: str, library: str, channel: int) -> None:
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    sys.path.append(cffi_folder)
    with open(bindings, "rb") as source:  # noqa: PTH123
        exec(source.read(), generated := {"__name__": "calls"})
    calls = generated["ffi"].dlopen(library)  # type: ignore[attr-defined]
    seconds = calls.parity_serve(channel)
    with open(channel, "rb", closefd=False) as requests, open(channel, "wb", closefd=False) as replies:
        run_job(requests, replies, seconds)


if __name__ == "__main__":
    serve(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]))
