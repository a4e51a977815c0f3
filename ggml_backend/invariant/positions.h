/* The position in its sequence of each cell of a KV cache. llama.cpp does not tell a backend, so we keep track.
 *
 * A cell gets its position when a graph writes it. llama.cpp also fills cells outside any graph, as when it restores a
 * cached prompt. So each position is kept with a fingerprint of the cell's key, by which a copy is recognized. */
#ifndef PARITY_POSITIONS_H
#define PARITY_POSITIONS_H

#include "backend.h"

enum { NO_POSITION = -1 };

typedef struct {
    uint64_t fingerprint;
    int32_t position;
} cell;

typedef struct cache_positions {
    const char *keys; /* the K cache of one layer, which has a row for each cell */
    size_t row_bytes;
    int64_t count;
    cell *cells;
    cell *history; /* a ring of the cells that were written last */
    size_t written;
    int32_t most_earlier_keys; /* that a token has seen */
    bool has_slid;             /* a token has seen that many, but not all of its sequence */
    struct cache_positions *next;
} cache_positions;

/* The list's entry for a K cache, which is added if it is new. */
cache_positions *positions_of(cache_positions **list, const tensor *cache);
void free_positions(cache_positions *list);

/* Gives the right position to each of these cells. Returns false if one has a key that we do not recognize. */
bool recognize_cells(cache_positions *self, const bool *is_wanted);

/* Call this once a cell has its position and its key. */
void remember_cell(cache_positions *self, int64_t index);

#endif
