"""Checks that llama-server gives the same log-probabilities at any concurrency, with and without prompt caching.

    python bench/server_invariance.py LLAMA_SERVER LLAMA_DIR MODEL.gguf

LLAMA_SERVER is a llama-server of the pin, and LLAMA_DIR has the pin's CPU variants. The server runs on the loopback
address three times: with our backend in the invariant mode, with llama.cpp alone, and on x64, which reads each
sequence as one batch and so gives the wanted values. The exit status is 1 if ours differ from those.
"""

import argparse
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

from parity.jobs.bench.llama_client import BACKEND_VARIABLE, INVARIANT_VARIABLE, folder_with_only
from parity.reference.ggml_backend import build_backend
from parity.trace.defaults import best_build
from parity.trace.libllama import Installation, locate

SLOTS, STEPS, SHARED_TOKENS = 8, 3, 40
WORDS = (1000, 20_000)  # lower tokens are often single bytes, and a reply leaves out a broken character
START_SECONDS = 300
OPENER = build_opener(ProxyHandler({}))

Step = tuple[int, tuple[tuple[int, float], ...]]  # the chosen token, and the likeliest with their log-probabilities


def prompts() -> list[list[int]]:
    """They begin alike, so that a slot's cache can serve a part of another request."""
    tokens = random.Random(0)
    start = [tokens.randrange(*WORDS) for _ in range(SHARED_TOKENS)]
    return [start + [tokens.randrange(*WORDS) for _ in range(24 + 5 * slot)] for slot in range(SLOTS)]


def ask(port: int, path: str, body: Mapping[str, Any] | None = None) -> Any:
    request = Request(f"http://127.0.0.1:{port}/{path}", body and json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")
    with OPENER.open(request) as reply:
        return json.load(reply)


def complete(port: int, prompt: list[int], *, steps: int, is_cached: bool) -> list[Step]:
    settings = {"n_predict": steps, "temperature": 0, "n_probs": 20, "ignore_eos": True, "cache_prompt": is_cached}
    reply = ask(port, "completion", {"prompt": prompt, **settings})
    return [
        (step["id"], tuple((token["id"], token["logprob"]) for token in step["top_logprobs"]))
        for step in reply["completion_probabilities"]
    ]


def wait_until_ready(process: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            ask(port, "health")
            return
        except OSError:
            time.sleep(0.5)
    sys.exit("llama-server did not start")


@contextmanager
def server(
    program: Path, model: Path, cpu: Installation, threads: int, slots: int, variables: Mapping[str, str]
) -> Iterator[int]:
    """Gives its port. ggml loads the best variant beside the program, so a copy runs beside the wanted one."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with TemporaryDirectory() as parent:
        folder = folder_with_only(cpu, Path(parent))
        command = [shutil.copy(program, folder), "-m", model.absolute(), "--host", "127.0.0.1", "--port", str(port)]
        command += ["--parallel", str(slots), "--kv-unified", "-c", "2048", "--flash-attn", "on", "-t", str(threads)]
        environment = {name: it for name, it in os.environ.items() if name != BACKEND_VARIABLE}
        environment |= {"LD_LIBRARY_PATH": f"{cpu.llama.parent}:{program.absolute().parent}", **variables}
        with subprocess.Popen([*command, "--log-verbosity", "1"], cwd=folder, env=environment) as process:
            try:
                wait_until_ready(process, port)
                yield port
            finally:
                process.terminate()


def in_one_batch(port: int, prompt: list[int]) -> list[Step]:
    steps: list[Step] = []
    for _ in range(STEPS):
        steps += complete(port, prompt + [token for token, _ in steps], steps=1, is_cached=False)
    return steps


def count_differences(name: str, port: int, wanted: list[list[Step]]) -> int:
    total = 0
    for concurrency, is_cached in product((1, 2, SLOTS), (False, True)):
        with ThreadPoolExecutor(concurrency) as clients:
            got = list(clients.map(partial(complete, port, steps=STEPS, is_cached=is_cached), prompts()))
        differing = sum(ours != theirs for ours, theirs in zip(got, wanted, strict=True))
        print(
            f"{name}, {concurrency} at once, cache_prompt {is_cached}: {differing} of {SLOTS} replies differ from x64's"
        )
        total += differing
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("server", "llama", "model"):
        parser.add_argument(name, type=Path)
    given = parser.parse_args()
    start, best = partial(server, given.server, given.model), locate(given.llama, best_build(given.llama))
    with start(locate(given.llama, "x64"), 1, 1, {}) as port:
        wanted = [in_one_batch(port, prompt) for prompt in prompts()]
    with start(best, 2, SLOTS, {BACKEND_VARIABLE: str(build_backend()), INVARIANT_VARIABLE: "1"}) as port:
        differing = count_differences("ours", port, wanted)
    with start(best, 1, SLOTS, {}) as port:
        count_differences(best.build, port, wanted)
    sys.exit(differing > 0)


if __name__ == "__main__":
    main()
