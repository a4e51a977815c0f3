/* Kernels for a mixture of experts as users write them: sound ones, and the same with one fault each. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef struct { uint16_t d; int8_t q[32]; } block;

enum fault {
    NONE, IN_DOUBLE, UNSIGNED, IDS_TRANSPOSED, SLOT_AS_EXPERT, FIRST_ROW, STAYS_GROUPED, FIRST_MATCH, ROOM_FOR_32,
    ROOM_FOR_100, STOPS_AT_UNUSED, BYTE_IDS, SHORT_STRIDE, PAIRS_ONLY,
};

static float from_half(uint16_t half) {
    int exponent = half >> 10 & 31, fraction = half & 1023;
    float size = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
    return half >> 15 ? -size : size;
}

static float dot(enum fault fault, const block *w, const block *x, int blocks) {
    float sum = 0;
    double wide = 0;
    for (int b = 0; b < blocks; b++) {
        int whole = 0;
        for (int i = 0; i < 32; i++) whole += (fault == UNSIGNED ? (uint8_t)w[b].q[i] : w[b].q[i]) * x[b].q[i];
        sum += from_half(w[b].d) * from_half(x[b].d) * whole;
        wide += (double)from_half(w[b].d) * from_half(x[b].d) * whole;
    }
    return fault == IN_DOUBLE ? wide : sum;
}

static void grouped(enum fault fault, const block *x, const block *w, const int32_t *ids, float *out, int tokens,
                    int used, int x_rows, int experts, int rows, int k) {
    int blocks = k / 32, done = 0, *list = malloc(sizeof *list * tokens * used);
    for (int expert = 0; expert < experts; expert++) {
        int count = 0;
        for (int token = 0; token < tokens; token++) {
            for (int slot = 0; slot < used; slot++) {
                int id = ids[fault == IDS_TRANSPOSED ? slot * tokens + token : token * used + slot];
                if (fault == SLOT_AS_EXPERT) id = slot;
                if (fault == BYTE_IDS) id = (uint8_t)id;
                if (id != expert) continue;
                list[count++] = token * used + slot;
                if (fault == FIRST_MATCH) break;
            }
        }
        if (fault == STOPS_AT_UNUSED && done && !count) break;
        if (fault == ROOM_FOR_32 && count > 32) count = 32;
        if (fault == ROOM_FOR_100 && count > 100) count = 100;
        if (fault == PAIRS_ONLY) count -= count % 2;
        const block *own = w + (size_t)expert * rows * (fault == SHORT_STRIDE ? 1 : blocks);
        for (int i = 0; i < count; i++, done++) {
            int x_row = list[i] / used * x_rows + (fault == FIRST_ROW ? 0 : list[i] % x_rows);
            const block *input = x + (size_t)x_row * blocks;
            float *line = out + (size_t)(fault == STAYS_GROUPED ? done : list[i]) * rows;
            for (int row = 0; row < rows; row++) line[row] = dot(fault, own + (size_t)row * blocks, input, blocks);
        }
    }
    free(list);
}

#define GROUPED(name, fault)                                                                                      \
    void name(const block *x, const block *w, const int32_t *ids, float *out, int tokens, int used, int x_rows,   \
              int experts, int rows, int k) {                                                                     \
        grouped(fault, x, w, ids, out, tokens, used, x_rows, experts, rows, k);                                   \
    }
GROUPED(moe, NONE)
GROUPED(moe_in_double, IN_DOUBLE)
GROUPED(moe_unsigned, UNSIGNED)
GROUPED(moe_ids_transposed, IDS_TRANSPOSED)
GROUPED(moe_slot_as_expert, SLOT_AS_EXPERT)
GROUPED(moe_first_row, FIRST_ROW)
GROUPED(moe_stays_grouped, STAYS_GROUPED)
GROUPED(moe_first_match, FIRST_MATCH)
GROUPED(moe_room_for_32, ROOM_FOR_32)
GROUPED(moe_room_for_100, ROOM_FOR_100)
GROUPED(moe_stops_at_unused, STOPS_AT_UNUSED)
GROUPED(moe_byte_ids, BYTE_IDS)
GROUPED(moe_short_stride, SHORT_STRIDE)
GROUPED(moe_pairs_only, PAIRS_ONLY)

/* One token, whose slots each have a row of x, and a part of the rows. */
void moe_down(float *out, const block *w, const block *x, const int32_t *ids, int used, int rows, int k, int ith,
              int nth) {
    int n = k / 32;
    for (int row = ith; row < rows; row += nth)
        for (int slot = 0; slot < used; slot++)
            out[slot * rows + row] = dot(NONE, w + ((size_t)ids[slot] * rows + row) * n, x + slot * n, n);
}

/* Two of eight experts, on floats that it does not quantize. */
void moe_two_of_eight(const float *x, const block *w, const int32_t *ids, float *out, int tokens, int rows, int k) {
    for (size_t slot = 0; slot < 2 * (size_t)tokens; slot++) {
        const block *next = w + (size_t)ids[slot] * rows * (k / 32);
        for (int row = 0; row < rows; row++) {
            float sum = 0;
            for (int i = 0; i < k; i += 32, next++)
                for (int j = 0; j < 32; j++) sum += from_half(next->d) * next->q[j] * x[slot / 2 * k + i + j];
            out[slot * rows + row] = sum;
        }
    }
}

/* For the fixture's experts, whose scales all fit a half. */
static block *from_mxfp4(const uint8_t *w, int count) {
    static const int8_t levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    block *wide = malloc(count * sizeof *wide);
    for (int b = 0; b < count; b++, w += 17) {
        wide[b].d = (w[0] - 128 + 15) << 10;
        for (int i = 0; i < 32; i++) wide[b].q[i] = levels[w[1 + i % 16] >> i / 16 * 4 & 15];
    }
    return wide;
}

void gemv_mxfp4(const uint8_t *w, const block *x, float *out, int rows, int k) {
    block *wide = from_mxfp4(w, rows * k / 32);
    for (int row = 0; row < rows; row++) out[row] = dot(NONE, wide + row * k / 32, x, k / 32);
    free(wide);
}

void moe_mxfp4_first_row(const block *x, const uint8_t *w, const int32_t *ids, float *out, int tokens, int used,
                         int x_rows, int experts, int rows, int k) {
    block *wide = from_mxfp4(w, experts * rows * k / 32);
    grouped(FIRST_ROW, x, wide, ids, out, tokens, used, x_rows, experts, rows, k);
    free(wide);
}

void add_bias(float *x, const float *bias, const int32_t *ids, int slots, int k) {
    for (int i = 0; i < slots * k; i++) x[i] += bias[ids[i / k] * k + i % k];
}

void add_bias_of_first_token(float *x, const float *bias, const int32_t *ids, int tokens, int used, int k) {
    for (int token = 0; token < tokens; token++) add_bias(x + token * used * k, bias, ids, used, k);
}

static int32_t bits_of(float value) {
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Equal values come first to last in one row, and last to first in the next. */
void sort_by_ranks(const float *x, int32_t *out, int rows, int k, int descending) {
    for (int row = 0; row < rows; row++, x += k, out += k) {
        for (int i = 0; i < k; i++) {
            int rank = 0;
            for (int j = 0; j < k; j++)
                rank += x[j] == x[i] ? (row % 2 ? j > i : j < i) : (x[j] > x[i]) == descending;
            out[rank] = i;
        }
    }
}

#define RANKING(name, comes_before, store)                     \
    void name(const float *x, int32_t *out, int k) {           \
        for (int i = 0; i < k; i++) {                          \
            int rank = 0;                                      \
            for (int j = 0; j < k; j++) rank += comes_before;  \
            store;                                             \
        }                                                      \
    }
#define BY(key) key(x[j]) > key(x[i]) || (key(x[j]) == key(x[i]) && j < i)
#define NEGATED(value) -(value)
RANKING(sort_ascending, BY(NEGATED), out[rank] = i)
RANKING(sort_by_bits, BY(bits_of), out[rank] = i)
RANKING(sort_gives_ranks, BY(+), out[i] = rank)
RANKING(sort_without_ties, x[j] > x[i], out[rank] = i)

/* From the least of the chosen up, and of equal values the last. */
void top_rising(const float *x, int32_t *out, int k, int top) {
    for (int left = top; left-- > 0;) {
        int best = -1, before = left + 1 < top ? out[left + 1] : -1;
        for (int i = 0; i < k; i++) {
            int is_free = before < 0 || x[i] < x[before] || (x[i] == x[before] && i < before);
            if (is_free && (best < 0 || x[i] >= x[best])) best = i;
        }
        out[left] = best;
    }
}

static void top_by_sentinel(const float *x, int32_t *out, int k, int top, float least) {
    float *copy = memcpy(malloc(k * sizeof *x), x, k * sizeof *x);
    for (int n = 0; n < top; n++) {
        float peak = least;
        out[n] = 0;
        for (int i = 0; i < k; i++)
            if (copy[i] > peak) peak = copy[i], out[n] = i;
        copy[out[n]] = least;
    }
    free(copy);
}

void top_from_zero(const float *x, int32_t *out, int k, int top) { top_by_sentinel(x, out, k, top, 0); }
void top_by_infinity(const float *x, int32_t *out, int k, int top) { top_by_sentinel(x, out, k, top, -INFINITY); }

float sum_in_float(const float *x, int k) {
    float sum = 0;
    for (int i = 0; i < k; i++) sum += x[i];
    return sum;
}

float sum_of_whole_steps(const float *x, int k) { return sum_in_float(x, k / 8 * 8); }

void sum_not_reset(const float *x, float *out, int rows, int k) {
    for (int row = 0; row < rows; row++) out[row] = sum_in_float(x, (row + 1) * k);
}

void ids_through_floats(const int32_t *table, int index, int32_t *out, int k) {
    for (int i = 0; i < k; i++) out[i] = (int32_t)(int64_t)(float)table[index * k + i];
}
