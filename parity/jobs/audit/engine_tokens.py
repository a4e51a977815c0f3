"""Finds the tokens that an engine ran, and holds them against those that it should have run."""

from collections.abc import Sequence
from difflib import SequenceMatcher

import numpy as np
from gguf import Keys

from parity.arrays import Array, Floats
from parity.inputs.gguf_reader import GgufFile, Tensor
from parity.jobs.audit.array_rows import Saved, SavedSequence
from parity.jobs.audit.results import Cause, Judged
from parity.jobs.audit.tokens import TINY

EMBEDDINGS = "token_embd.weight"
# Between an engine's row and the table's. A checkpoint's row has 0.995 with its Q4_0, and two tokens seldom 0.95.
MIN_COSINE = 0.985
TIED_COSINE = 1e-5  # tokens that were never trained can have the same row
ROWS_AT_ONCE = 2048
MAX_SHOWN_TOKENS = 8
SPECIAL_NAMES = {Keys.Tokenizer.EOS_ID: "EOS", Keys.Tokenizer.BOS_ID: "BOS"}
STANDS_FOR = str.maketrans({"Ġ": " ", "▁": " ", "Ċ": "\n", "ĉ": "\t"})  # in the vocabularies of BPE and SentencePiece


def tokens_of(sequence: SavedSequence, model: GgufFile, expected: Sequence[int]) -> tuple[int, ...] | None:
    """The ids that the engine saved, or else those whose embeddings are among its arrays. None if it has neither."""
    table = model.tensors.get(EMBEDDINGS)
    if sequence.tokens is not None or table is None:
        return sequence.tokens
    candidates = [array for array in sequence.arrays if array.shape[-1:] == (table.k,) and 0 not in array.shape]
    if not candidates:
        return None
    # The last row, since the first token's hidden state stays near one direction through all layers.
    _, cosines = _nearest_rows(table, np.stack([_rows(array)[-1] for array in candidates]))
    if not cosines.max() >= MIN_COSINE:
        return None
    rows = _rows(candidates[int(cosines.argmax())])
    ids, cosines = _nearest_rows(table, rows)
    if not cosines.min() >= MIN_COSINE or len(rows) < (sequence.row_count(table.k) or 0):
        return None
    shared = [token for token in expected[: len(ids)] if 0 <= token < table.rows]
    if shared:
        of_expected = (_unit(table.format.dequantize(table.data[shared])) * _unit(rows[: len(shared)])).sum(axis=1)
        ids[: len(shared)] = np.where(of_expected >= cosines[: len(shared)] - TIED_COSINE, shared, ids[: len(shared)])
    return tuple(ids.tolist())


def _rows(array: Saved) -> Floats:
    """Of a stack of layers, the first."""
    values = np.atleast_2d(array.load())
    return np.array(values[(0,) * (values.ndim - 2)], np.float32)


def _unit(rows: Floats) -> Floats:
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), TINY)))


def _nearest_rows(table: Tensor, rows: Floats) -> tuple[Array, Array]:
    """For each row, the token whose embedding points most nearly the same way, and their cosine."""
    rows, ids, best = _unit(rows), np.zeros(len(rows), np.int64), np.full(len(rows), -1.0)
    for first in range(0, table.rows, ROWS_AT_ONCE):
        part = table.format.dequantize(table.data[first : first + ROWS_AT_ONCE])
        cosines = rows @ part.T / np.maximum(np.sqrt(np.einsum("rk,rk->r", part, part)), TINY)
        ids = np.where(cosines.max(axis=1) > best, first + cosines.argmax(axis=1), ids)
        best = np.fmax(best, cosines.max(axis=1))
    return ids, best


def special_token(model: GgufFile, key: str) -> int | None:
    token = model.metadata.get(key)
    return token if isinstance(token, int) else None


def as_text(model: GgufFile, tokens: Sequence[int]) -> str:
    """Each token's text and id, as in `'Hello' (19556) ' world' (905)`."""
    vocabulary = model.metadata.get(Keys.Tokenizer.LIST, ())
    shown = [
        f"{str(vocabulary[token]).translate(STANDS_FOR)!r} ({token})" if 0 <= token < len(vocabulary) else str(token)
        for token in tokens[:MAX_SHOWN_TOKENS]
    ]
    return " ".join(shown) + (" ..." if len(tokens) > MAX_SHOWN_TOKENS else "") or "nothing"


def token_difference(model: GgufFile, ran: Sequence[int], expected: Sequence[int], source: str) -> Judged | None:
    """The first difference, or None if the engine's tokens start with the expected ones, which `source` gave."""
    if tuple(ran[: len(expected)]) == tuple(expected):
        return None
    position = next((at for at, pair in enumerate(zip(ran, expected, strict=False)) if pair[0] != pair[1]), len(ran))
    # The stretch that differs ends where the two agree again.
    ran, expected = list(ran[position:]), list(expected[position:])
    agreeing = SequenceMatcher(None, ran, expected, autojunk=False).get_matching_blocks()[0]
    extra, lacking = ran[: agreeing.a], expected[: agreeing.b]
    names = {special_token(model, key): name for key, name in SPECIAL_NAMES.items()}
    if not lacking:
        slug, detail = "extra-token", f"has an extra {_named(extra, names)}: {as_text(model, extra)}"
    elif not extra:
        slug, detail = "missing-token", f"lacks a {_named(lacking, names)}: {as_text(model, lacking)}"
    elif len(lacking) == 1 and len(extra) > 1 and _spelled(model, extra) == _spelled(model, lacking) != "":
        slug, detail = "split-token", f"splits {as_text(model, lacking)} into {as_text(model, extra)}"
    else:
        slug, detail = "other-tokens", f"has {as_text(model, extra)} in place of {as_text(model, lacking)}"
    facts = (f"from there the engine has {as_text(model, ran)}", f"and {source} has {as_text(model, expected)}")
    cause = Cause(slug, f"at position {position} the engine {detail}", "", (), 0.0, stage="tokens")
    return Judged(0, None, "tokens", "", "wrong", facts=facts, cause=cause, stage="tokens", position=position)


def _named(tokens: Sequence[int], names: dict[int | None, str]) -> str:
    return names.get(tokens[0], "token") if len(tokens) == 1 else "run of tokens"


def _spelled(model: GgufFile, tokens: Sequence[int]) -> str:
    vocabulary = model.metadata.get(Keys.Tokenizer.LIST, ())
    return "".join(str(vocabulary[token]) for token in tokens if token < len(vocabulary)).translate(STANDS_FOR).strip()
