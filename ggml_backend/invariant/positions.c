#include "invariant/positions.h"

#include <stdlib.h>

enum { HISTORY_CELLS = 1 << 21, FINGERPRINT_BYTES = 256, AMBIGUOUS = -2 };

/* Of the start of a cell's key. It is never 0, which a cell has until it is first written. */
static uint64_t fingerprint_of(const cache_positions *self, int64_t index) {
    uint64_t words[FINGERPRINT_BYTES / sizeof(uint64_t)] = {0}, hash = 0;
    memcpy(words, self->keys + index * self->row_bytes, least(sizeof words, self->row_bytes));
    for (size_t i = 0; i < sizeof words / sizeof *words; i++) {
        hash = (hash ^ words[i]) * 0x9e3779b97f4a7c15u;
        hash ^= hash >> 29;
    }
    return hash | 1;
}

cache_positions *positions_of(cache_positions **list, const tensor *cache) {
    for (cache_positions *known = *list; known; known = known->next)
        if (known->keys == cache->data && known->row_bytes == cache->nb[1] && known->count == row_count(cache))
            return known;
    cache_positions *added = zeroed(1, sizeof *added);
    *added = (cache_positions){.keys = cache->data, .row_bytes = cache->nb[1], .count = row_count(cache), .next = *list};
    added->cells = zeroed(added->count, sizeof(cell));
    added->history = zeroed(HISTORY_CELLS, sizeof(cell)); /* its pages take memory only as they fill */
    return *list = added;
}

void free_positions(cache_positions *list) {
    for (cache_positions *next; list; list = next) {
        next = list->next;
        free(list->cells);
        free(list->history);
        free(list);
    }
}

void remember_cell(cache_positions *self, int64_t index) {
    self->cells[index].fingerprint = fingerprint_of(self, index);
    self->history[self->written++ % HISTORY_CELLS] = self->cells[index];
}

static int by_fingerprint(const void *a, const void *b) {
    const uint64_t left = ((const cell *)a)->fingerprint, right = ((const cell *)b)->fingerprint;
    return (left > right) - (left < right);
}

/* Sorts the cells, and gives each fingerprint among them the position that it has in the history. */
static void look_up(const cache_positions *self, cell *wanted, size_t count) {
    qsort(wanted, count, sizeof *wanted, by_fingerprint);
    for (int64_t i = 0; i < least(self->written, HISTORY_CELLS); i++) {
        const cell *earlier = &self->history[i];
        cell *found = bsearch(earlier, wanted, count, sizeof *wanted, by_fingerprint);
        if (!found || found->position == earlier->position) continue;
        found->position = found->position == NO_POSITION ? earlier->position : AMBIGUOUS;
    }
}

bool recognize_cells(cache_positions *self, const bool *is_wanted) {
    int64_t *changed = zeroed(self->count, sizeof *changed), count = 0;
    for (int64_t index = 0; index < self->count; index++)
        if (is_wanted[index] && fingerprint_of(self, index) != self->cells[index].fingerprint) changed[count++] = index;

    cell *copies = zeroed(count, sizeof *copies);
    for (int64_t i = 0; i < count; i++) copies[i] = (cell){fingerprint_of(self, changed[i]), NO_POSITION};
    if (count) look_up(self, copies, count);
    int64_t done = 0;
    for (; done < count; done++) {
        const cell wanted = {.fingerprint = fingerprint_of(self, changed[done])};
        const cell *found = bsearch(&wanted, copies, count, sizeof *copies, by_fingerprint);
        if (found->position < 0) break;
        self->cells[changed[done]].position = found->position;
        remember_cell(self, changed[done]);
    }
    free(changed);
    free(copies);
    return done == count;
}
