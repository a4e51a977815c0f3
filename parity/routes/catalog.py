"""The routes. Each reads the start of the same two texts, so a token's logits must not depend on the route.

They share a few batch sizes, since each size brings new kinds of nodes to judge.
"""

from dataclasses import replace

from parity.routes.session import MOST_TOKENS, Route, Session
from parity.trace.libllama import ModelKind

PIECE = 26  # more than a tiny model's sliding window
SHORT_PIECE = 7  # repacked weights take four tokens as a matrix, and the other three one by one
SHIFT = 37
BOTH_TEXTS = (0, 1)


def _one_batch(session: Session) -> None:
    """Gives every token that another route has. The first text is long enough for tiled attention and for BLAS."""
    session.new_context()
    session.decode(MOST_TOKENS)
    session.new_context()
    session.decode(PIECE, texts=[1])
    session.decode(1, texts=[1])


def _in_pieces(session: Session) -> None:
    session.new_context()
    for count in (PIECE, SHORT_PIECE, 1):
        session.decode(count)


def _two_sequences(session: Session) -> None:
    session.new_context()
    for count in (PIECE // 2, PIECE // 2, 1):
        session.decode(count, BOTH_TEXTS)


def _shifted(session: Session) -> None:
    """Rope depends only on the distance between tokens, so a prompt that is read late and moved back is the same."""
    session.new_context()
    session.position_offset = SHIFT
    session.decode(PIECE, only_last=True)
    session.shift_back()
    session.decode(SHORT_PIECE)


def _restored(session: Session) -> None:
    session.new_context()
    session.decode(PIECE, only_last=True)
    session.restore_context()
    session.decode(SHORT_PIECE)
    session.restore_sequence(1)
    session.decode(1)


def _embedded(session: Session) -> None:
    session.new_context(embeddings=True)
    session.encode(PIECE)


def _encoded_then_one_batch(session: Session) -> None:
    session.new_context()
    session.encode(PIECE)
    session.decode(PIECE)


def _encoded_then_in_pieces(session: Session) -> None:
    session.new_context()
    session.encode(PIECE)
    for count in (SHORT_PIECE, 1):
        session.decode(count)


def with_and_without_flash_attention(*routes: Route) -> tuple[Route, ...]:
    return *routes, *(replace(route, flash_attention=False) for route in routes)


ONE_BATCH = Route("one batch", _one_batch)
IN_PIECES = Route("a prompt in pieces", _in_pieces, checks_fusions=True)
TWO_STREAMS = Route("two sequences in separate streams", _two_sequences, sequences=2, checks_fusions=True)
UNIFIED = Route("two sequences in a unified cache", _two_sequences, sequences=2, is_unified=True)
RESTORED = Route("a restored state", _restored, sequences=2)
K_SHIFT = Route("a K shift", _shifted)
QUANTIZED_K_SHIFT = Route("a K shift of a Q8_0 cache", _shifted, cache_type="Q8_0")
# For a model whose logits a shift may change. Its nodes are still judged.
UNCOMPARED_K_SHIFT = replace(K_SHIFT, is_compared=False)

# For any model of a kind. A real one is costly to run, and may have positions that rope alone does not carry.
ROUTES_BY_KIND: dict[ModelKind, tuple[Route, ...]] = {
    "decoder": (ONE_BATCH, *with_and_without_flash_attention(IN_PIECES), TWO_STREAMS, UNCOMPARED_K_SHIFT),
    "embedding": with_and_without_flash_attention(Route("one batch", _embedded, checks_fusions=True)),
    "encoder-decoder": with_and_without_flash_attention(
        Route("one batch", _encoded_then_one_batch),
        Route("a prompt in pieces", _encoded_then_in_pieces, checks_fusions=True),
    ),
}
