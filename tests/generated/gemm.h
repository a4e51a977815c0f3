/* A correct Q8_0 matmul in pieces. It is kept fast, because generated cases are large. */
#include "../planted/blocks.h"

#define GEMM const q8_0 *w, const q8_0 *x, float *out, int tokens, int rows, int k
#define EACH_OUTPUT EACH(t, tokens) EACH(r, rows)
#define OUT(t, r) out[(size_t)(t) * rows + (r)]
#define LINE(base, i) ((base) + (size_t)(i) * (k / 32))
#define PART(t, r, from, to) dot(LINE(w, r), LINE(x, t), from, to)
#define DOT(t, r) PART(t, r, 0, k / 32)
#define MIN(a, b) ((a) < (b) ? (a) : (b))

static float halves[1 << 16];

__attribute__((constructor)) static void fill_halves(void) { EACH(h, 1 << 16) halves[h] = widen(h); }

static inline float dot(const q8_0 *w, const q8_0 *x, int from, int to) {
    float sum = 0;
    for (int b = from; b < to; b++) sum += halves[w[b].d] * halves[x[b].d] * q8_sum(w + b, x + b, 0, 32);
    return sum;
}
