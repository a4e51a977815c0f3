"""Feeds two texts to a model in whatever pieces a route asks for, and keeps the logits. Runs in the worker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from parity.arrays import Floats
from parity.errors import ParityError
from parity.trace.libllama import Libllama, Model
from parity.trace.options import Options

CONTEXT_LENGTH = 256  # for each sequence; llama.cpp rounds any less up to this
MOST_TOKENS = 70  # in a text and in a batch
ENCODED = -1  # in place of a text's number, for an encoder's output
Logits = dict[tuple[int, int], Floats]  # by the number of a text, and that of a token in it


class CallFailed(Exception):
    """libllama reported an error for a call that it has no reason to refuse."""


@dataclass(frozen=True)
class Route:
    """One way to get a model's logits."""

    title: str
    drive: Callable[["Session"], None]
    flash_attention: bool = True
    sequences: int = 1
    is_unified: bool = False  # whether the sequences share one cache, or each has a stream of its own
    cache_type: str = "F16"
    is_compared: bool = True  # with the other routes
    checks_fusions: bool = False  # whether it runs both node by node and in whole graphs

    def __str__(self) -> str:
        return f"{self.title}, {'with' if self.flash_attention else 'without'} flash attention"


class Session:
    """One run of a route. What this release or this model cannot do raises ParityError."""

    def __init__(
        self, llama: Libllama, model: Model, route: Route, texts: Sequence[Sequence[int]], callback: Any
    ) -> None:
        self._ffi, self._lib = llama.ffi, llama.lib
        self._model, self._route, self._texts, self._callback = model, route, texts, callback
        self._context: Any = None
        self._fed = [0] * len(texts)  # how many tokens of each text are in the cache
        self._sequence_ids = [number % route.sequences for number in range(len(texts))]
        self.position_offset = 0  # from a token's number in its text to its position
        self.logits: Logits = {}

    def new_context(self, embeddings: bool = False) -> None:
        """Goes on in a context whose cache is empty."""
        self.close()
        route = self._route
        options = Options(
            flash_attention=route.flash_attention, cache_type_k=route.cache_type, cache_type_v=route.cache_type
        )
        self._context = self._model.new_context(
            CONTEXT_LENGTH * route.sequences,
            MOST_TOKENS,
            self._callback,
            embeddings,
            options=options,
            sequences=route.sequences,
            is_unified=route.is_unified,
        )

    def close(self) -> None:
        if self._context:
            self._ffi.release(self._context)
        self._context = None

    def decode(self, count: int, texts: Sequence[int] = (0,), only_last: bool = False) -> None:
        """Runs the next `count` tokens of each of these texts in one batch, and keeps the logits of all or of the
        last."""
        places = [(text, self._fed[text] + index) for text in texts for index in range(count)]
        wanted = [not only_last or place == places[-1] for place in places]
        new = self._ffi.new
        sequence_ids = [new("llama_seq_id[]", [self._sequence_ids[text]]) for text, _ in places]
        arrays = {
            "token": new("llama_token[]", [self._texts[text][index] for text, index in places]),
            "pos": new("llama_pos[]", [index + self.position_offset for _, index in places]),
            "n_seq_id": new("int32_t[]", [1] * len(places)),
            "seq_id": new("llama_seq_id *[]", sequence_ids),
            "logits": new("int8_t[]", wanted),
        }
        batch = new("struct llama_batch *", {"n_tokens": len(places), **arrays})
        if status := self._lib.llama_decode(self._context, batch[0]):
            raise CallFailed(f"llama_decode returns {status}")
        for row in np.flatnonzero(wanted):
            if not (logits := self._lib.llama_get_logits_ith(self._context, row)):
                raise CallFailed("llama_get_logits_ith returns no logits")
            self.logits[places[row]] = np.frombuffer(self._ffi.buffer(logits, 4 * self._model.vocab_size), "f").copy()
        for text in texts:
            self._fed[text] += count

    def encode(self, count: int) -> None:
        """Runs an encoder on the start of the last text. Its whole output is kept as if it were one token's logits."""
        self.logits[ENCODED, 0] = self._model.embed(self._context, self._texts[-1][:count])

    def shift_back(self) -> None:
        """Moves the cached tokens to the positions that they have in their text. The next batch rotates their keys."""
        memory = self._lib.llama_get_memory(self._context)
        if not self._lib.llama_memory_can_shift(memory):
            raise ParityError("llama.cpp cannot shift the cache of this architecture")
        self._lib.llama_memory_seq_add(memory, 0, -1, -1, -self.position_offset)
        self.position_offset = 0

    def restore_context(self) -> None:
        """Saves the state of the whole context, and goes on in a new one that has loaded it."""
        lib = self._lib
        state = self._ffi.new("uint8_t[]", lib.llama_state_get_size(self._context))
        size = lib.llama_state_get_data(self._context, state, len(state))
        self.new_context()
        if not size or lib.llama_state_set_data(self._context, state, size) != size:
            raise CallFailed("llama_state_set_data does not take what llama_state_get_data gave")

    def restore_sequence(self, sequence_id: int) -> None:
        """Saves the state of the first text alone, and goes on in a new context that has loaded it under this id."""
        lib, old_id = self._lib, self._sequence_ids[0]
        state = self._ffi.new("uint8_t[]", lib.llama_state_seq_get_size(self._context, old_id))
        size = lib.llama_state_seq_get_data(self._context, state, len(state), old_id)
        self.new_context()
        self._sequence_ids[0] = sequence_id
        if not size or not lib.llama_state_seq_set_data(self._context, state, size, sequence_id):
            raise CallFailed("llama_state_seq_set_data does not take what llama_state_seq_get_data gave")
