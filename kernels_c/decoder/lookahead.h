/* Prefetching of a cache's next rows. The CPU drops prefetches that come in a burst, so the loops over the present
 * rows each ask for a little now and then. */
#ifndef PARITY_DECODER_LOOKAHEAD_H
#define PARITY_DECODER_LOOKAHEAD_H

#include "decoder/lanes.h"

enum { CACHE_LINE = 64, LINES_PER_FETCH = 2 };

/* The first `bytes` of each of some rows. `at` is the next byte to ask for in `row`. */
typedef struct {
    uintptr_t row;
    size_t at, bytes, stride;
    int rows_left;
} coming_rows;

typedef struct { coming_rows keys, values; } lookahead;

INLINE void fetch_some(coming_rows *rows) {
    if (rows->rows_left <= 0) return;
    UNROLL for (int line = 0; line < LINES_PER_FETCH; line++)
        __builtin_prefetch((const void *)(rows->row + rows->at + line * CACHE_LINE));
    rows->at += LINES_PER_FETCH * CACHE_LINE;
    if (rows->at < rows->bytes) return;
    rows->at = 0;
    rows->row += rows->stride;
    rows->rows_left--;
}

INLINE void fetch_ahead(lookahead *ahead) {
    fetch_some(&ahead->keys);
    fetch_some(&ahead->values);
}

#endif
