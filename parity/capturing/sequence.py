"""Gathers a PyTorch model's tensors by position, however it batches its tokens."""

from collections import defaultdict
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from parity.errors import ParityError


class TokenRows:
    """Tensors are kept as [sequences, tokens, values], in one piece for each pass of the model."""

    def __init__(self) -> None:
        self._torch = import_module("torch")
        self.tokens: Any = None  # [sequences, all the tokens so far]
        self._new_tokens = 0  # of the running pass
        self._pieces: dict[str, list[tuple[int, Any]]] = defaultdict(list)  # each with the position after its last row

    @property
    def length(self) -> int:
        return 0 if self.tokens is None else int(self.tokens.shape[1])

    def continues_at(self, tokens: Any) -> int:
        """The position of these tokens, for a model that does not show its cache: 0 if they repeat the earlier ones."""
        if self.tokens is None or len(tokens) != len(self.tokens):
            return 0
        shared = min(tokens.shape[1], self.length)
        is_repeat = tokens.shape[1] > 1 and self._torch.equal(tokens[:, :shared], self.tokens[:, :shared])
        return 0 if is_repeat else self.length

    def begin(self, tokens: Any, position: int) -> None:
        """The model is about to run `tokens`, after `position` earlier ones."""
        if position > self.length:
            raise ParityError(
                f"the cache holds {position} tokens, of which {self.length} were captured; "
                "run the prompt inside the `with` block too"
            )
        # An audit needs rows that were computed from each other, so a second pass replaces the first.
        self.cut_to(position)
        self.tokens = self._torch.cat([self.tokens, tokens], dim=1) if position else tokens
        self._new_tokens = tokens.shape[1]

    def cut_to(self, length: int) -> None:
        if length >= self.length:
            return
        self.tokens = self.tokens[:, :length]
        for name, pieces in self._pieces.items():
            kept = ((min(end, length), rows[:, : max(rows.shape[1] - max(end - length, 0), 0)]) for end, rows in pieces)
            self._pieces[name] = [(end, rows) for end, rows in kept if rows.shape[1]]

    def add(self, name: str, tensor: Any) -> None:
        """Keeps a copy, since the model may go on to change it in place. One with no axis of tokens is left out."""
        if self.tokens is None or tensor.ndim < 2:
            return
        sequences, tokens, shape = len(self.tokens), self._new_tokens, tensor.shape
        if tensor.ndim == 4 and shape[0] == sequences and shape[1] != tokens == shape[2]:
            tensor = tensor.transpose(1, 2)
        elif tensor.ndim == 2 and shape[0] in (sequences, sequences * tokens):
            tensor = tensor.unflatten(0, (sequences, -1))
        if tensor.ndim > 2 and len(tensor) == sequences and tensor.shape[1] <= tokens:
            self._pieces[name].append((self.length, tensor.detach().flatten(2).to("cpu", copy=True)))

    def forget_last(self, name: str) -> None:
        if self._pieces[name] and self._pieces[name][-1][0] == self.length:
            self._pieces[name].pop()

    def joined(self) -> Iterator[tuple[str, Any]]:
        """Each tensor's rows up to the last token. Models often compute only the last tokens' logits."""
        for name, pieces in self._pieces.items():
            run: list[Any] = []
            start = self.length
            for end, rows in reversed(pieces):
                if end != start or (run and rows.shape[2] != run[0].shape[2]):
                    break
                run.insert(0, rows)
                start -= rows.shape[1]
            if run:
                yield name, self._torch.cat(run, dim=1)
