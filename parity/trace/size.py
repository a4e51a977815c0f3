"""Says how large a trace will be, from llama.cpp's graph and before anything is computed."""

import math
import shutil
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from parity.errors import ParityError
from parity.inputs.gguf_reader import GgufFile
from parity.native.process import Send
from parity.trace.graph import Node, Storage, byte_shape
from parity.trace.graph_only import SkippingObserver
from parity.trace.libllama import Installation, Libllama, Model, known_api
from parity.trace.options import Options
from parity.trace.record import in_worker, prompt_batches

DESCRIPTION_BYTES = 500  # of a node and its storage, as JSON
COPIES_ON_DISK = 2  # the tensors wait in a file of their own until the header is known


def expected_size(files: Installation, model: GgufFile, prompt: str | Sequence[int], options: Options) -> int:
    """In bytes. A trace stores equal tensors once, so it is usually somewhat smaller."""
    with closing(in_worker(options.timeout, _add_up, files, model.path, set(model.tensors), prompt, options)) as run:
        return sum(run)


def size_text(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{math.ceil(size / 1e6)} MB"


def require_room(output: Path, size: int) -> None:
    folder = output.resolve().parent
    if output.exists() and not output.is_file():  # a pipe or a device
        return
    if (free := shutil.disk_usage(folder).free) < COPIES_ON_DISK * size:
        raise ParityError(
            f"writing this trace takes about {size_text(COPIES_ON_DISK * size)}, and {folder} has {size_text(free)} "
            "free. Keep less with --layers or --name, or run fewer tokens. `parity audit` needs no trace."
        )


@known_api()
def _add_up(
    send: Send, files: Installation, path: Path, weights: Collection[str], prompt: str | Sequence[int], options: Options
) -> None:
    """Sends the size of each step."""
    llama = Libllama(files)
    model = Model(llama, path, replace(options, repack=False))
    tokens = model.tokens_of(prompt)
    batches = prompt_batches(model, tokens, options)
    sizes: list[int] = []

    def note(message: object) -> None:
        if isinstance(message, Node):
            data = 0 if message.is_view else math.prod(byte_shape(message.written_shape, message.output.format))
            sizes.append(data + DESCRIPTION_BYTES)
        elif isinstance(message, Storage) and message.kind in ("input", "omitted"):
            sizes.append(message.size)

    observer, only_embeds = SkippingObserver(llama, note, options, weights), model.kind == "embedding"
    decoded = [tokens[:1]] if options.steps and not only_embeds else []  # it stands for all the later steps
    context = model.new_context(len(tokens) + 2, max(map(len, batches)), observer.callback, only_embeds)
    for index, batch in enumerate([*batches, *decoded]):
        run_step = model.embed if index == 0 and model.kind != "decoder" else model.decode
        run_step(context, batch)
        observer.end_step()
        send(sum(sizes) * (options.steps if index == len(batches) else 1))
        sizes.clear()
