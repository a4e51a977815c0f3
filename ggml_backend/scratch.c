#include <stdlib.h>

#include "backend.h"

enum { CACHE_LINE = 64 };

void *room(scratch *s, int slot, size_t bytes) {
    if (s->memory[slot] && bytes <= s->bytes[slot]) return s->memory[slot];
    free(s->memory[slot]);
    s->bytes[slot] = (bytes / CACHE_LINE + 1) * CACHE_LINE;
    s->memory[slot] = aligned_alloc(CACHE_LINE, s->bytes[slot]);
    if (!s->memory[slot]) fail(NULL, "out of memory");
    return s->memory[slot];
}

void free_scratch(scratch *s) {
    for (int slot = 0; slot < SLOTS; slot++) free(s->memory[slot]);
}

void *zeroed(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory) fail(NULL, "out of memory");
    return memory;
}
