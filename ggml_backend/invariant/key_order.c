#include "invariant/key_order.h"

#include <stdlib.h>

enum { NO_CELL = -1 };

/* Tokens are numbered through the whole batch, slice after slice. */
typedef struct {
    const tensor *mask, *key_rows;
    key_cells where;
    cell *cells;
    int64_t slice_tokens, tokens, columns;
} batch;

static int64_t own_cell(const batch *b, int64_t token) { return b->where.cache ? b->where.new_cells[token] : token; }

/* The cell that a token sees in a column of the mask, or NO_CELL if the column is hidden from it. */
static int64_t cell_in_sight(const batch *b, int64_t token, int64_t column) {
    const int64_t slice = token / b->slice_tokens;
    const ggml_fp16_t *biases = row_at(b->mask, (place){token % b->slice_tokens, 0, slice});
    if (biases[column] == HIDDEN_HALF) return NO_CELL;
    const int32_t *rows = b->key_rows ? row_at(b->key_rows, (place){slice, 0, 0}) : NULL;
    return b->where.first_cell + slice * b->where.slice_cells + (rows ? rows[column] : column);
}

/* Whether we know the position of each cell that the batch sees and does not write. */
static bool knows_earlier_cells(const batch *b) {
    bool *is_earlier = zeroed(b->where.cache->count, sizeof *is_earlier);
    for (int64_t token = 0; token < b->tokens; token++)
        for (int64_t column = 0; column < b->columns; column++) {
            const int64_t seen = cell_in_sight(b, token, column);
            if (seen != NO_CELL) is_earlier[seen] = true;
        }
    for (int64_t token = 0; token < b->tokens; token++) is_earlier[own_cell(b, token)] = false;
    const bool is_known = recognize_cells(b->where.cache, is_earlier);
    free(is_earlier);
    return is_known;
}

/* Puts a token one after the latest cell that it sees. Returns that cell, or NO_CELL if it starts a sequence. */
static int64_t give_position(const batch *b, int64_t token, window *found) {
    int64_t latest = NO_CELL;
    int32_t position = 0, earlier_keys = 0;
    for (int64_t column = 0; column < b->columns; column++) {
        const int64_t seen = cell_in_sight(b, token, column);
        if (seen == NO_CELL || b->cells[seen].position == NO_POSITION) continue;
        earlier_keys++;
        if (b->cells[seen].position < position) continue;
        latest = seen;
        position = b->cells[seen].position + 1;
    }
    b->cells[own_cell(b, token)].position = position;
    *found = (window){position, earlier_keys};
    return latest;
}

/* Gives every token its position, and cuts the batch into runs. */
static void find_runs(const batch *b, key_order *order) {
    for (int64_t token = 0; token < b->tokens; token++) b->cells[own_cell(b, token)] = (cell){0, NO_POSITION};
    order->runs = zeroed(b->tokens, sizeof *order->runs);
    order->windows = zeroed(b->tokens, sizeof *order->windows);
    order->tokens = b->tokens;
    for (int64_t token = 0; token < b->tokens; token++) {
        const int64_t latest = give_position(b, token, &order->windows[token]), in_slice = token % b->slice_tokens;
        const bool follows = in_slice > 0 && latest == own_cell(b, token - 1);
        if (!follows || order->runs[order->count - 1].tokens == MOST_TOKENS_IN_A_RUN)
            order->runs[order->count++] = (token_run){.slice = token / b->slice_tokens, .first_token = in_slice};
        order->runs[order->count - 1].tokens++;
    }
}

/* The position of what any token of the run sees in a column, or NO_POSITION. */
static int32_t position_in_sight(const batch *b, const token_run *run, int64_t column) {
    const int64_t first = run->slice * b->slice_tokens + run->first_token;
    for (int64_t token = first; token < first + run->tokens; token++) {
        const int64_t seen = cell_in_sight(b, token, column);
        if (seen != NO_CELL) return b->cells[seen].position;
    }
    return NO_POSITION;
}

/* Fills in a run's columns. Returns false if two of them have one position. */
static bool sort_columns(const batch *b, token_run *run) {
    int32_t *positions = zeroed(b->columns, sizeof *positions), lowest = INT32_MAX, highest = NO_POSITION;
    for (int64_t column = 0; column < b->columns; column++) {
        const int32_t position = positions[column] = position_in_sight(b, run, column);
        if (position != NO_POSITION && position < lowest) lowest = position;
        if (position > highest) highest = position;
    }
    const int32_t start = lowest - lowest % KEYS_IN_A_TILE;
    run->keys = highest == NO_POSITION ? 0 : highest + 1 - start;
    run->columns = zeroed(run->keys, sizeof *run->columns);
    for (int64_t key = 0; key < run->keys; key++) run->columns[key] = -1;
    bool is_distinct = true;
    for (int64_t column = 0; column < b->columns; column++) {
        if (positions[column] == NO_POSITION) continue;
        int32_t *slot = &run->columns[positions[column] - start];
        if (*slot >= 0) is_distinct = false;
        *slot = column;
    }
    free(positions);
    run->is_in_order = true;
    for (int64_t key = 0; key < run->keys; key++)
        if (run->columns[key] != key) run->is_in_order = false;
    return is_distinct;
}

const char *find_key_order(const tensor *attention, key_cells where, key_order *order) {
    const tensor *q = attention->src[0], *mask = attention->src[3];
    batch b = {mask, attention->src[5], where, NULL, q->ne[1], q->ne[1] * q->ne[3], mask->ne[0]};
    if (where.cache && !knows_earlier_cells(&b))
        return "the cache has keys whose positions are unknown: a context shift or --cache-reuse moved them, another "
               "context computed them, or they were restored and occur at two positions. Remove the sequence, and "
               "read its prompt again";
    b.cells = where.cache ? where.cache->cells : zeroed(b.tokens, sizeof(cell));
    find_runs(&b, order);
    bool is_sorted = true;
    for (int64_t i = 0; is_sorted && i < order->count; i++) is_sorted = sort_columns(&b, &order->runs[i]);
    if (!where.cache) free(b.cells);
    return is_sorted ? NULL : "a token sees two keys at one position";
}

void free_key_order(key_order *order) {
    for (int64_t i = 0; i < order->count; i++) free(order->runs[i].columns);
    free(order->runs);
    free(order->windows);
}
