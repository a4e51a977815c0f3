/* Tiled attention sums 64 keys at a time, so its bits depend on which cells of the cache the keys lie in. A key order
 * puts each query's keys back where they would lie if its sequence were alone in the cache, and read as one batch. */
#ifndef PARITY_KEY_ORDER_H
#define PARITY_KEY_ORDER_H

#include "invariant/positions.h"

enum { KEYS_IN_A_TILE = 64, MOST_TOKENS_IN_A_RUN = 32 };

/* Tokens that follow each other in the batch and in their sequence. `slice` is their index on the node's last axis. */
typedef struct {
    int64_t slice, first_token, tokens, keys;
    int32_t *columns; /* the mask's column for each position from the start of a tile on, or -1 if none is in sight */
    bool is_in_order; /* columns[key] is key, as it is for a sequence that has the cache to itself */
} token_run;

/* A token's position, and how many keys before it are in sight. */
typedef struct { int32_t position, earlier_keys; } window;

typedef struct {
    token_run *runs;
    window *windows; /* one for each token */
    int64_t count, tokens;
} key_order;

/* Where an attention node's keys lie. Without a cache they are the batch's own tokens, and `cache` is null. */
typedef struct {
    cache_positions *cache;
    int64_t first_cell, slice_cells; /* the cell of key 0 in the first slice, and from one slice to the next */
    const int64_t *new_cells;        /* the one that each token of the batch is written to */
} key_cells;

/* Gives the batch's cells their positions, and fills in the order. Returns null, or why there is no order. */
const char *find_key_order(const tensor *attention, key_cells where, key_order *order);
void free_key_order(key_order *order);

/* In windows.c. Each is false if a token has lost keys that it should see. */
bool has_whole_windows(const key_order *order, cache_positions *cache);
bool have_same_positions(const key_order *one, const key_order *other, bool may_have_chunks);

/* In ops/attention.c: computes a node with its keys in this order. */
void attend_in_order(pool *p, int threads, const tensor *attention, const key_order *order);

#endif
