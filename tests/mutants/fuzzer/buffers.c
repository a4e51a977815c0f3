/* Poisoned buffers that touch a guard page at one end, and have a checked margin at the other. */
#include "fuzzer.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { GUARD = 1 << 20, MOST_BUFFERS = 16 };

static struct { unsigned char *pages, *data; size_t span, bytes; } buffers[MOST_BUFFERS];
static int count;

void *guarded(size_t bytes, size_t alignment) {
    size_t page = sysconf(_SC_PAGESIZE), span = (bytes / page + 1) * page;
    unsigned char *map = mmap(NULL, span + 2 * GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (count == MOST_BUFFERS || map == MAP_FAILED || mprotect(map + GUARD, span, PROT_READ | PROT_WRITE)) abort();
    buffers[count].pages = memset(map + GUARD, POISON, span);
    buffers[count].data = map + GUARD + (one_in(3) ? 0 : (span - bytes) / alignment * alignment);
    buffers[count].span = span;
    buffers[count].bytes = bytes;
    return buffers[count++].data;
}

/* Makes the buffers so far read-only. */
void seal_buffers(void) {
    for (int i = 0; i < count; i++) mprotect(buffers[i].pages, buffers[i].span, PROT_READ);
}

static bool poisoned(const unsigned char *from, const unsigned char *to) {
    return from == to || (*from == POISON && !memcmp(from, from + 1, to - from - 1));
}

bool margins_intact(void) {
    for (int i = 0; i < count; i++) {
        if (!poisoned(buffers[i].pages, buffers[i].data)) return false;
        if (!poisoned(buffers[i].data + buffers[i].bytes, buffers[i].pages + buffers[i].span)) return false;
    }
    return true;
}

void free_buffers(void) {
    for (; count; count--) munmap(buffers[count - 1].pages - GUARD, buffers[count - 1].span + 2 * GUARD);
}
