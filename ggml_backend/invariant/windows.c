/* llama.cpp can drop keys that are still in a token's sliding window. It does so when it plans a batch of several
 * micro-batches in a unified cache, and when a sequence is cut back too far. We are not told the window's size, so we
 * find that out from the masks. */
#include "invariant/key_order.h"

/* The most keys that any token has seen stand in for the window's size. */
bool has_whole_windows(const key_order *order, cache_positions *cache) {
    const window *end = order->windows + order->tokens;
    for (const window *w = order->windows; w < end; w++)
        if (w->earlier_keys > cache->most_earlier_keys) cache->most_earlier_keys = w->earlier_keys;
    for (const window *w = order->windows; w < end; w++) {
        if (w->earlier_keys == w->position) continue; /* it sees all of its sequence */
        if (w->earlier_keys < cache->most_earlier_keys) return false;
        cache->has_slid = true;
    }
    return true;
}

/* A token that has lost all its keys in one cache gets position 0 there, which another cache of the model contradicts.
 * Chunked attention restarts the positions too, but only at a multiple of the tile size. */
bool have_same_positions(const key_order *one, const key_order *other, bool may_have_chunks) {
    for (int64_t token = 0; token < least(one->tokens, other->tokens); token++) {
        const int32_t apart = one->windows[token].position - other->windows[token].position;
        if (may_have_chunks ? apart % KEYS_IN_A_TILE : apart) return false;
    }
    return true;
}
