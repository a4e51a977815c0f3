/* A tile for the types whose strips are first summed within their block, in slot 1, and then scaled as a whole. */
#ifndef PARITY_BLOCK_TILE_H
#define PARITY_BLOCK_TILE_H

#include "vector/strip_tile.h"

/* Moves a block's sums into the running sums, and leaves them zero. `unit` is what an integer dot counts in. */
INLINE void end_block(strip_rule rule, vf d, float unit, const strip *x, size_t tokens, vf *inner, vf *sums) {
    for (size_t t = 0, i = 0; t < tokens; t++, i += PANELS(rule.max_code)) {
        sums[i] += rule.order == SCALED_INTEGER ? (d * x[t].d) * (to_floats((vi)inner[i]) * unit) : d * inner[i];
        inner[i] = (vf){0};
    }
}

/* Where a strip's weights are in their grid: two uint16 in each lane of up to four vectors. A block's are all stored
 * before the first is used, because a look-up that had to wait for its index would stall the CPU. */
typedef struct { vi pairs[4]; } grid_indices;

/* Defines tile_W from RULE_W, scale_W(panel), index_W(panel, strip, indices) and unpack_W(panel, strip, indices, w). */
#define DEFINE_BLOCK_TYPE(W, X, elements, unit, prepare, ...)                                                          \
    enum { PANELS_##W = PANELS((int)MAX_CODE_##W), STRIPS_##W = (elements) / 32 };                                     \
    INLINE MULTIPLY(add_blocks_##W) {                                                                                  \
        enum { PANEL_BYTES = LANES * sizeof(block_##W) };                                                              \
        vf *inner = sums + tokens * PANELS_##W;                                                                        \
        for (; blocks; blocks--, packed += PANELS_##W * PANEL_BYTES, x += STRIPS_##W * tokens) {                       \
            grid_indices indices[PANELS_##W][STRIPS_##W];                                                              \
            for (int p = 0; p < PANELS_##W; p++)                                                                       \
                for (unsigned j = 0; j < STRIPS_##W; j++) index_##W(packed + p * PANEL_BYTES, j, &indices[p][j]);      \
            for (unsigned j = 0; j < STRIPS_##W; j++) {                                                                \
                strip_weights w[PANELS_##W];                                                                           \
                ahead = prefetch(ahead, PANELS_##W * PANEL_BYTES / STRIPS_##W);                                        \
                UNROLL for (int p = 0; p < PANELS_##W; p++)                                                            \
                    unpack_##W(packed + p * PANEL_BYTES, j, &indices[p][j], &w[p]);                                    \
                add_strip(RULE_##W, w, x + j * tokens, tokens, inner);                                                 \
            }                                                                                                          \
            for (int p = 0; p < PANELS_##W; p++)                                                                       \
                end_block(RULE_##W, scale_##W(packed + p * PANEL_BYTES), unit, x, tokens, inner + p, sums + p);        \
        }                                                                                                              \
    }                                                                                                                  \
    ADD_LONE(W) {                                                                                                      \
        vf inner = {0};                                                                                                \
        grid_indices indices[STRIPS_##W];                                                                              \
        for (unsigned j = 0; j < STRIPS_##W; j++) index_##W(panel, j, &indices[j]);                                    \
        for (unsigned j = 0; j < STRIPS_##W; j++) {                                                                    \
            strip_weights w;                                                                                           \
            ahead = prefetch(ahead, LANES * sizeof(block_##W) / STRIPS_##W);                                           \
            unpack_##W(panel, j, &indices[j], &w);                                                                     \
            add_lone_strip(RULE_##W, &w, x + j, &inner);                                                               \
        }                                                                                                              \
        end_block(RULE_##W, scale_##W(panel), unit, x, 1, &inner, sums);                                               \
    }                                                                                                                  \
    DEFINE_TILE(W, X, elements, STRIPS_##W, PANELS_##W, 2, ZERO_POINT_##W, prepare, __VA_ARGS__)

#define INDEX(W) INLINE void index_##W(const uint8_t *panel, unsigned j, grid_indices *indices)
#define NO_GRID(W) INDEX(W) { (void)panel, (void)j, (void)indices; }
#define UNPACK(W)                                                                    \
    INLINE void unpack_##W(const uint8_t *panel, unsigned j, __attribute__((unused)) const grid_indices *indices, \
                           strip_weights *w)

/* A code is the weight's value plus `zero`, and at most `most`. */
#define BLOCK_RULE(W, order, zero, most, in_halves)         \
    enum { ZERO_POINT_##W = (zero), MAX_CODE_##W = (most) }; \
    static const strip_rule RULE_##W = {order, zero, most, in_halves};

#define HALF_SCALE(W) INLINE vf scale_##W(const uint8_t *panel) { return load_halves(AT(panel, W, d)); }

/* Unit `index` of a field that is cut into units of `width` bits, in the low bits, under those that follow it. */
INLINE vi from_unit(const uint8_t *field, unsigned width, unsigned index) {
    return shift_right(word_at(field, index * width / 32), index * width % 32);
}

#endif
