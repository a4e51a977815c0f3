/* Matmuls whose parts or threads get in each other's way. Sleeps make each race all but certain. */
#include <pthread.h>
#include <unistd.h>

#include "gemm.h"

#define PARTS GEMM, int ith, int nth
#define FIRST_ROW(part) ((int)((int64_t)rows * (part) / nth))
#define EACH_OWN_ROW for (int r = FIRST_ROW(ith); r < FIRST_ROW(ith + 1); r++)

void part_clears_the_next(PARTS) {
    EACH(t, tokens) {
        EACH_OWN_ROW OUT(t, r) = DOT(t, r);
        if (FIRST_ROW(ith + 1) < rows) OUT(t, FIRST_ROW(ith + 1)) = 0;
    }
}

/* Both ends are rounded up to a tile of 4 rows, but a part is given one tile at least. All values are right. */
void small_parts_overlap(PARTS) {
    int begin = (FIRST_ROW(ith) + 3) / 4 * 4, end = (FIRST_ROW(ith + 1) + 3) / 4 * 4;
    if (end == begin) end += 4;
    EACH(t, tokens) for (int r = begin; r < MIN(end, rows); r++) OUT(t, r) = DOT(t, r);
}

void parts_share_a_buffer(PARTS) {
    static volatile float staged;
    EACH(t, tokens) EACH_OWN_ROW {
        staged = DOT(t, r);
        if (nth > 1 && t == 0 && r == FIRST_ROW(ith)) usleep(1000);
        OUT(t, r) = staged;
    }
}

static void *write_late(void *place) {
    usleep(5000);
    *(float *)place = 1;
    return NULL;
}

void thread_not_joined(GEMM) {
    pthread_t thread;
    EACH_OUTPUT if (t || r) OUT(t, r) = DOT(t, r);
    if (!pthread_create(&thread, NULL, write_late, out)) pthread_detach(thread);
}
