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

#define STRIPS(max_code) (SPLITS_SIGNS && (max_code) == WHOLE_BYTE ? 2 : 1) /* for 32 activations */

INLINE void add_tokens(strip_rule rule, const strip_weights *w, const strip *x, int count, vf *sums) {
    const int panels = PANELS(rule.max_code), strips = STRIPS(rule.max_code);
    running_dot dots[MAX_TOKEN_STEP][MAX_PANELS];
    UNROLL for (int t = 0; t < count; t++) {
        vi start = splat(rule.zero_point || strips == 2 ? x[t * strips].start : 0);
        UNROLL for (int p = 0; p < panels; p++)
            dots[t][p] = (running_dot){.total = rule.order == INTEGER_SUM ? (vi)sums[t * panels + p] : start};
    }
#ifdef PAIRS_TOKENS
    const int paired = count / 2 * 2;
    UNROLL for (int t = 0; t < paired; t += 2)
        UNROLL for (int p = 0; p < panels; p++)
            add_strips_of_two(&dots[t][p], &dots[t + 1][p], w[p].codes, x[t].codes, x[t + 1].codes);
#else
    const int paired = 0;
#endif
    UNROLL for (int i = 0; i < 8; i++)
        UNROLL for (int t = paired; t < count; t++)
            UNROLL for (int p = 0; p < panels; p++)
                dots[t][p] = add_word(dots[t][p], w[p].codes[i], x[t * strips].codes, i, rule.max_code);
    UNROLL for (int t = 0; t < count; t++) {
        strip scales = {.d = x[t * strips].d, .start = x[t * strips].start}; /* the stores might alias them */
        UNROLL for (int p = 0; p < panels; p++) {
            vf *sum = &sums[t * panels + p];
            *sum = add_dot(rule.order, rule.order == INTEGER_SUM ? (vf){0} : *sum, &w[p], &scales, dots[t][p].total);
        }
    }
}

INLINE void add_lone_strip(strip_rule rule, const strip_weights *w, const strip *x, vf *sum) {
    running_dot dot = {.total = splat(rule.zero_point || STRIPS(rule.max_code) == 2 ? x->start : 0)};
    running_dot other = {0}; /* two chains, since each four-byte dot waits for the last */
    UNROLL for (int i = 0; i < 8; i++) {
        running_dot *chain = HAS_DOT4 && i % 2 ? &other : &dot;
        *chain = add_word(*chain, w->codes[i], x->codes, i, rule.max_code);
    }
    dot.total += other.total;
    *sum = add_dot(rule.order, *sum, w, x, dot.total);
}

#if HAS_TILES
enum { TILE_PANELS = PANELS(0) };

/* dots[t][p] = strip t . panel p, for signed codes and `tokens` rounded up to TILE_TOKENS. */
void dot_on_tiles(const vi codes[TILE_PANELS * 8], const strip *x, size_t tokens, vi *dots);

INLINE void add_tokens_on_tiles(strip_rule rule, const strip_weights *w, const strip *x, size_t tokens, vf *sums) {
    vi codes[TILE_PANELS * 8], dots[MAX_TOKENS * TILE_PANELS];
    UNROLL for (int i = 0; i < TILE_PANELS * 8; i++) codes[i] = subtract_bytes(w[i / 8].codes[i % 8], rule.zero_point);
    dot_on_tiles(codes, x, tokens, dots);
    for (size_t t = 0, i = 0; t < tokens; t++)
        UNROLL for (int p = 0; p < TILE_PANELS; p++, i++) sums[i] = add_dot(rule.order, sums[i], &w[p], &x[t], dots[i]);
}
#endif

INLINE void add_strip(strip_rule rule, const strip_weights *w, const strip *x, size_t tokens, vf *sums) {
#if HAS_TILES
    if (tokens >= MIN_TILE_TOKENS) {
        add_tokens_on_tiles(rule, w, x, tokens, sums);
        return;
    }
#endif
    const size_t panels = PANELS(rule.max_code), strips = STRIPS(rule.max_code), step = TOKEN_STEP(rule.max_code);
    size_t t = 0;
    if (step > 1 && !HAS_TILES)
        for (; t + step <= tokens; t += step) add_tokens(rule, w, x + t * strips, step, sums + t * panels);
    for (; t < tokens; t++) add_tokens(rule, w, x + t * strips, 1, sums + t * panels);
}

#endif
