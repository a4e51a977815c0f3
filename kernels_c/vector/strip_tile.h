/* The tile for types that take a strip's 32 elements as one integer dot. One strip of a group's weights stays in
 * registers while all tokens go by, so it is unpacked once however many there are. */
#ifndef PARITY_STRIP_TILE_H
#define PARITY_STRIP_TILE_H

#include "vector/panel.h"

/* How a strip's dot S joins the sum. */
typedef enum {
    DOT_FIRST,    /* (S * dw) * dx */
    SCALES_FIRST, /* (dw * dx) * S */
    WITH_OFFSET,  /* (dw * dx) * S + extra * sx */
    SUB_SCALED,   /* ((dw * dx) * extra) * S */
    INTEGER_SUM,  /* S, into a slot that holds integers */
} float_order;

typedef struct {
    vi codes[8];
    vf d, extra;
} strip_weights;

/* A code is its weight's value plus zero_point. */
typedef struct {
    float_order order;
    int zero_point, max_code;
} strip_rule;

INLINE vf add_dot(float_order order, vf sum, const strip_weights *w, const strip *x, vi dot) {
    switch (order) {
    case DOT_FIRST: return sum + (to_floats(dot) * w->d) * x->d;
    case SCALES_FIRST: return sum + (w->d * x->d) * to_floats(dot);
    case WITH_OFFSET: return sum + ((w->d * x->d) * to_floats(dot) + w->extra * x->sum);
    case SUB_SCALED: return sum + ((w->d * x->d) * w->extra) * to_floats(dot);
    default: return (vf)((vi)sum + dot);
    }
}

INLINE void add_tokens(strip_rule rule, const strip_weights w[PANELS], const strip *x, int count, vf *sums) {
    vi dots[TOKEN_STEP][PANELS];
    UNROLL for (int t = 0; t < count; t++)
        UNROLL for (int p = 0; p < PANELS; p++) dots[t][p] = splat(rule.zero_point ? x[t].start : 0);
#if HAS_DOT4
    UNROLL for (int i = 0; i < 8; i++)
        UNROLL for (int t = 0; t < count; t++)
            UNROLL for (int p = 0; p < PANELS; p++) dots[t][p] = dot4(dots[t][p], w[p].codes[i], x[t].codes, i);
#else
    dots[0][0] = dot32(dots[0][0], w->codes, x->codes, rule.max_code);
#endif
    UNROLL for (int t = 0; t < count; t++) {
        strip scales = {.d = x[t].d, .start = x[t].start}; /* read once, although the stores might alias it */
        UNROLL for (int p = 0; p < PANELS; p++)
            sums[t * PANELS + p] = add_dot(rule.order, sums[t * PANELS + p], &w[p], &scales, dots[t][p]);
    }
}

#if HAS_TILES
/* dots[t][p] = strip t . panel p, for signed codes and `tokens` rounded up to TILE_TOKENS. */
void dot_on_tiles(const vi codes[PANELS * 8], const strip *x, size_t tokens, vi *dots);

INLINE void add_tokens_on_tiles(strip_rule rule, const strip_weights w[PANELS], const strip *x, size_t tokens,
                                vf *sums) {
    vi codes[PANELS * 8], dots[MAX_TOKENS * PANELS];
    UNROLL for (int i = 0; i < PANELS * 8; i++) codes[i] = subtract_bytes(w[i / 8].codes[i % 8], rule.zero_point);
    dot_on_tiles(codes, x, tokens, dots);
    for (size_t t = 0; t < tokens; t++)
        UNROLL for (int p = 0; p < PANELS; p++)
            sums[t * PANELS + p] = add_dot(rule.order, sums[t * PANELS + p], &w[p], &x[t], dots[t * PANELS + p]);
}
#endif

INLINE void add_strip(strip_rule rule, const strip_weights w[PANELS], const strip *x, size_t tokens, vf *sums) {
#if HAS_TILES
    if (tokens >= MIN_TILE_TOKENS) {
        add_tokens_on_tiles(rule, w, x, tokens, sums);
        return;
    }
#endif
    size_t t = 0;
    if (TOKEN_STEP > 1 && !HAS_TILES)
        for (; t + TOKEN_STEP <= tokens; t += TOKEN_STEP) add_tokens(rule, w, x + t, TOKEN_STEP, sums + t * PANELS);
    for (; t < tokens; t++) add_tokens(rule, w, x + t, 1, sums + t * PANELS);
}

#endif
