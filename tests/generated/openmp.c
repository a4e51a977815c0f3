/* `sum` should be private. Which thread writes it last is left to the clock, so that no two runs need agree. */
#include <omp.h>

#include "gemm.h"

void shared_accumulator(GEMM) {
    volatile float sum;
#pragma omp parallel num_threads(2)
    EACH(t, tokens) for (int pair = 0; pair < rows; pair += 2) {
        int r = pair + omp_get_thread_num(), is_racing = t == 0 && pair < 32;
        if (!is_racing) {
            if (r < rows) OUT(t, r) = DOT(t, r);
            continue;
        }
        int is_late = (int64_t)(omp_get_wtime() * 1e9) % 7 < 3;
        if (r < rows && !is_late) sum = DOT(t, r);
#pragma omp barrier
        if (r < rows && is_late) sum = DOT(t, r);
#pragma omp barrier
        if (r < rows) OUT(t, r) = sum;
#pragma omp barrier
    }
}
