"""Asks the real llama.cpp about a model. Each question is one job of a worker."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from parity.arrays import Floats
from parity.native.process import Send
from parity.native.targets import host_features
from parity.reference.llama import find_llama
from parity.trace.libllama import Installation, Libllama, Model, ModelKind, known_api, locate
from parity.trace.options import Options
from parity.trace.record import in_worker

FAST_BUILD = "haswell"  # many times as fast as x64, whose bits do not matter here


@dataclass(frozen=True)
class Vocabulary:
    """What llama.cpp makes of the file's keys, with its defaults and its own rules."""

    bos: int
    eos: int
    ends_generation: frozenset[int]
    added_before: list[int]  # to every text
    added_after: list[int]


@dataclass(frozen=True)
class LlamaRun:
    kind: ModelKind
    output: Floats  # [tokens, vocabulary], or the embeddings with the model's pooling


@dataclass(frozen=True)
class InLlama:
    files: Installation

    @staticmethod
    def at(folder: Path) -> "InLlama":
        is_fast = FAST_BUILD in find_llama(folder).builds and "avx2" in host_features()
        return InLlama(locate(folder, FAST_BUILD if is_fast else None))

    def vocabulary(self, model: Path) -> Vocabulary:
        found: Vocabulary = self._ask(_vocabulary, model)
        return found

    def tokenize(self, model: Path, texts: Sequence[str]) -> list[list[int]]:
        """Each text's tokens. Special ones are recognized, and none are added."""
        return list(self._ask(_tokenize, model, texts))

    def run(self, model: Path, tokens: Sequence[int]) -> LlamaRun:
        found: LlamaRun = self._ask(_run, model, tokens)
        return found

    def _ask(self, job: Any, *arguments: object) -> Any:
        with closing(in_worker(Options.timeout, job, self.files, *arguments)) as answers:
            return next(answers)


def added_around(plain: list[int], whole: list[int]) -> tuple[list[int], list[int]]:
    """The tokens that `whole` has before and after those of `plain`."""
    start = next((at for at in range(len(whole)) if whole[at : at + len(plain)] == plain), len(whole))
    return whole[:start], whole[start + len(plain) :]


@known_api()
def _vocabulary(send: Send, files: Installation, path: Path) -> None:
    llama = Libllama(files)
    model, lib = Model(llama, path, Options(), only_vocabulary=True), llama.lib
    ends = frozenset(token for token in range(model.vocab_size) if lib.llama_vocab_is_eog(model.vocab, token))
    added = added_around(model.tokenize("a", add_special=False), model.tokenize("a"))
    send(Vocabulary(lib.llama_vocab_bos(model.vocab), lib.llama_vocab_eos(model.vocab), ends, *added))


@known_api()
def _tokenize(send: Send, files: Installation, path: Path, texts: Sequence[str]) -> None:
    model = Model(Libllama(files), path, Options(), only_vocabulary=True)
    send([model.tokenize(text, add_special=False) for text in texts])


@known_api()
def _run(send: Send, files: Installation, path: Path, tokens: Sequence[int]) -> None:
    model = Model(Libllama(files), path, Options())
    tokens, only_embeds = model.tokens_of(tokens), model.kind != "decoder"
    context = model.new_context(len(tokens), len(tokens), embeddings=only_embeds)
    output = model.embed(context, tokens) if only_embeds else model.decode_all(context, tokens)
    send(LlamaRun(model.kind, np.atleast_2d(output)))
