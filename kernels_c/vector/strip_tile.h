/* The tile for types that take a strip's 32 elements as one integer dot, or as two. One strip of a group's weights
 * stays in registers while all tokens go by, so it is unpacked once however many there are. */
#ifndef PARITY_STRIP_TILE_H
#define PARITY_STRIP_TILE_H

#include "vector/panel.h"

/* How a strip's dot S joins the sum. */
typedef enum {
    DOT_FIRST,    /* (S * dw) * dx */
    SCALES_FIRST, /* (dw * dx) * S */
    WITH_OFFSET,  /* (dw * dx) * S + extra * sx */
    SUB_SCALED,   /* ((dw * dx) * extra) * S */
    TOKEN_SCALED, /* dx * S */
    HALF_SCALED,  /* (scale * dx) * S, for a float scale of each half */
    /* These two go into a slot that holds integers. */
    INTEGER_SUM,    /* S */
    SCALED_INTEGER, /* scale * S */
} float_order;

typedef struct {
    vi codes[8];
    vf d, extra;
    vi scales[2]; /* of the strip, or of each half */
} strip_weights;

/* A code is its weight's value plus zero_point. */
typedef struct {
    float_order order;
    int zero_point, max_code;
    bool in_halves; /* each 16 elements have a dot of their own */
} strip_rule;

/* Whether the running dot is two int16, whose sum is the negative of the strip's dot. */
INLINE bool stays_in_int16(strip_rule rule) { return STAYS_IN_INT16(rule.zero_point) && !rule.in_halves; }

INLINE vf add_dot(strip_rule rule, vf sum, const strip_weights *w, int half, const strip *x, vi dot) {
    if (stays_in_int16(rule)) { /* one multiplication widens it, turns its sign and applies any integer scale */
        if (rule.order == SCALED_INTEGER) return (vf)dot2((vi)sum, dot, (vi)-(vi16)int16_twice(w->scales[0], 0));
        dot = dot2(splat(0), dot, splat(-1));
    }
    switch (rule.order) {
    case DOT_FIRST: return sum + (to_floats(dot) * w->d) * x->d;
    case SCALES_FIRST: return sum + (w->d * x->d) * to_floats(dot);
    case WITH_OFFSET: return sum + ((w->d * x->d) * to_floats(dot) + w->extra * x->sum);
    case SUB_SCALED: return sum + ((w->d * x->d) * w->extra) * to_floats(dot);
    case TOKEN_SCALED: return sum + x->d * to_floats(dot);
    case HALF_SCALED: return sum + ((vf)w->scales[half] * x->d) * to_floats(dot);
    case SCALED_INTEGER: return (vf)((vi)sum + w->scales[half] * dot);
    default: return (vf)((vi)sum + dot);
    }
}

#define STRIPS(max_code) (SPLITS_SIGNS && (max_code) == WHOLE_BYTE ? 2 : 1) /* for 32 activations */

/* What a dot starts from, so that it cancels the weights' zero point. */
INLINE vi start_of(strip_rule rule, int half, const strip *x) {
    if (rule.in_halves) return dot2(splat(0), shift_left(splat((uint16_t)-rule.zero_point), 16 * half), splat(x->start));
    return splat(rule.zero_point || STRIPS(rule.max_code) == 2 ? x->start : 0);
}

INLINE running_dot add_strip_word(strip_rule rule, running_dot dot, const strip_weights *w, const strip *x, int word,
                                  int last) {
#if SUMS_BYTE_PAIRS
    if (stays_in_int16(rule)) return subtract_word(dot, w->codes[word], x->codes, word);
#endif
    return add_word(dot, w->codes[word], x->codes, word, last, rule.max_code);
}

/* Adds one token's dots with some panels of whole bytes. Most halves of a strip need a quarter fewer multiplications. */
INLINE void add_with_signs(const strip_weights *w, int panels, const strip x[2], running_dot *dots) {
#if SUMS_BYTE_PAIRS
    UNROLL for (int first = 0; first < 8; first += 4) {
        if (x[1].is_small[first / 4]) {
            UNROLL for (int i = first; i < first + 4; i += 2)
                UNROLL for (int p = 0; p < panels; p++) dots[p] = add_two_words(dots[p], w[p].codes, x->codes, i);
            continue;
        }
        __asm__ volatile("" : : : "memory"); /* or the compiler forms all products before the branch, and spills them */
        UNROLL for (int i = first; i < first + 4; i++)
            UNROLL for (int p = 0; p < panels; p++) dots[p] = add_word(dots[p], w[p].codes[i], x->codes, i, 7, WHOLE_BYTE);
    }
#else
    (void)w, (void)panels, (void)x, (void)dots;
#endif
}

/* Adds the dots of a whole strip, or those of one half. */
INLINE void add_dots(strip_rule rule, const strip_weights *w, int half, const strip *x, int count, vf *sums) {
    const int panels = PANELS(rule.max_code), strips = STRIPS(rule.max_code);
    const int first = 4 * half, last = rule.in_halves ? first + 3 : 7;
    running_dot dots[MAX_TOKEN_STEP][MAX_PANELS];
    UNROLL for (int t = 0; t < count; t++) {
        vi start = start_of(rule, half, &x[t * strips]);
        UNROLL for (int p = 0; p < panels; p++)
            dots[t][p] = (running_dot){.total = rule.order == INTEGER_SUM ? (vi)sums[t * panels + p] : start};
    }
#ifdef PAIRS_TOKENS
    const int paired = rule.in_halves ? 0 : count / 2 * 2;
    UNROLL for (int t = 0; t < paired; t += 2)
        UNROLL for (int p = 0; p < panels; p++)
            add_strips_of_two(&dots[t][p], &dots[t + 1][p], w[p].codes, x[t].codes, x[t + 1].codes);
#else
    const int paired = 0;
#endif
    if (strips == 2) {
        UNROLL for (int t = 0; t < count; t++) add_with_signs(w, panels, &x[t * strips], dots[t]);
    } else {
        UNROLL for (int i = first; i <= last; i++)
            UNROLL for (int t = paired; t < count; t++)
                UNROLL for (int p = 0; p < panels; p++) dots[t][p] = add_strip_word(rule, dots[t][p], &w[p], &x[t], i, last);
    }
    UNROLL for (int t = 0; t < count; t++) {
        strip scales = {.d = x[t * strips].d, .start = x[t * strips].start}; /* the stores might alias them */
        UNROLL for (int p = 0; p < panels; p++) {
            vf *sum = &sums[t * panels + p], before = rule.order == INTEGER_SUM ? (vf){0} : *sum;
            *sum = add_dot(rule, before, &w[p], half, &scales, dots[t][p].total);
        }
    }
}

INLINE void add_tokens(strip_rule rule, const strip_weights *w, const strip *x, int count, vf *sums) {
    add_dots(rule, w, 0, x, count, sums);
    if (rule.in_halves) add_dots(rule, w, 1, x, count, sums);
}

INLINE void add_lone_dot(strip_rule rule, const strip_weights *w, int half, const strip *x, vf *sum) {
    const int first = 4 * half, last = rule.in_halves ? first + 3 : 7;
    running_dot dot = {.total = start_of(rule, half, x)};
    running_dot other = {0}; /* two chains, since each four-byte dot waits for the last */
    UNROLL for (int i = first; i <= last; i++) {
        running_dot *chain = HAS_DOT4 && i % 2 ? &other : &dot;
        *chain = add_strip_word(rule, *chain, w, x, i, last);
    }
    dot.total += other.total;
    *sum = add_dot(rule, *sum, w, half, x, dot.total);
}

INLINE void add_lone_strip(strip_rule rule, const strip_weights *w, const strip *x, vf *sum) {
    add_lone_dot(rule, w, 0, x, sum);
    if (rule.in_halves) add_lone_dot(rule, w, 1, x, sum);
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
        UNROLL for (int p = 0; p < TILE_PANELS; p++, i++)
            sums[i] = add_dot(rule, sums[i], &w[p], 0, &x[t], dots[i]);
}
#endif

INLINE void add_strip(strip_rule rule, const strip_weights *w, const strip *x, size_t tokens, vf *sums) {
#if HAS_TILES
    if (tokens >= MIN_TILE_TOKENS && !rule.in_halves) {
        add_tokens_on_tiles(rule, w, x, tokens, sums);
        return;
    }
#endif
    const size_t panels = PANELS(rule.max_code), strips = STRIPS(rule.max_code);
    const size_t step = stays_in_int16(rule) ? INT16_TOKEN_STEP : TOKEN_STEP(rule.max_code);
    size_t t = 0;
    if (step > 1 && (!HAS_TILES || rule.in_halves))
        for (; t + step <= tokens; t += step) add_tokens(rule, w, x + t * strips, step, sums + t * panels);
    for (; t < tokens; t++) add_tokens(rule, w, x + t * strips, 1, sums + t * panels);
}

#endif
