/* Attention in each of llama.cpp's float orders. Queries that share a KV head go past the keys together, a tile of
 * keys at a time, so that each tile is widened once; every query still has sums of its own, in key order. */
#include <stdbool.h>

#include "decoder/alibi.h"
#include "decoder/exponential.h"
#include "decoder/x64_libm.h"

enum { TILE = 64, QUERIES = 32, SCRATCH_ALIGNMENT = 64 };

typedef void widen_row(const void *src, float *dst, int64_t n);
typedef void narrow_row(const float *src, void *dst, int64_t n);
typedef void product(const void *A, const void *B, const float *bias, float *C, int M, int N, int K);

typedef struct {
    int elements, bytes, query_bytes; /* of a block */
    widen_row *widen;
    narrow_row *prepare_query;
    product *multiply;
} cache_type;

static void widen_f32(const void *src, float *dst, int64_t n) { memcpy(dst, src, (size_t)n * sizeof *dst); }
static void keep_f32(const float *src, void *dst, int64_t n) { memcpy(dst, src, (size_t)n * sizeof *src); }

#define BACK_TO_BACK(name, gemm, a_bytes, b_bytes)                                                     \
    static void name(const void *A, const void *B, const float *bias, float *C, int M, int N, int K) { \
        gemm(A, B, bias, C, M, N, K, (size_t)K * a_bytes, (size_t)K * b_bytes);                        \
    }
BACK_TO_BACK(multiply_f32, gemm_nt_f32_f32, 4, 4)
BACK_TO_BACK(multiply_f16, gemm_nt_f16_f32, 4, 2)
BACK_TO_BACK(multiply_bf16, gemm_nt_bf16_bf16, 2, 2)

static const cache_type TYPES[] = {
    [PARITY_F32] = {1, 4, 4, widen_f32, keep_f32, multiply_f32},
    [PARITY_F16] = {1, 2, 4, dequant_f16, keep_f32, multiply_f16},
    [PARITY_BF16] = {1, 2, 2, dequant_bf16, quant_bf16, multiply_bf16},
    [PARITY_Q4_0] = {32, 18, 34, dequant_q4_0, quant_q8_0, gemm_nt_q4_0_q8_0},
    [PARITY_Q4_1] = {32, 20, 36, dequant_q4_1, quant_q8_1, gemm_nt_q4_1_q8_1},
    [PARITY_Q5_0] = {32, 22, 34, dequant_q5_0, quant_q8_0, gemm_nt_q5_0_q8_0},
    [PARITY_Q5_1] = {32, 24, 36, dequant_q5_1, quant_q8_1, gemm_nt_q5_1_q8_1},
    [PARITY_Q8_0] = {32, 34, 34, dequant_q8_0, quant_q8_0, gemm_nt_q8_0_q8_0},
    [PARITY_IQ4_NL] = {32, 18, 34, dequant_iq4_nl, quant_q8_0, gemm_nt_iq4_nl_q8_0},
};

typedef struct {
    const cache_type *type;
    const char *rows; /* of one KV head */
    size_t row_bytes, stride;
} cache;

/* A softmax under way: `sums` holds the values, weighted by exp(score - top). */
typedef struct {
    float top, total, *sums;
} running;

typedef struct {
    const float *mask;
    float slope, sink;
} query;

typedef struct {
    cache keys, values;
    int k, v_size, count;
    float scale, softcap;
    bool is_tiled;
    query queries[QUERIES];
    float *prepared, *key_tile, *value_tile, *row;
} job;

static int at_most(int limit, int64_t count) { return count < limit ? (int)count : limit; }

static void rescale(running *r, float top, int v_size) {
    float factor = expf(r->top - top);
    MAP(r->sums, v_size, AT(r->sums) * factor);
    r->total *= factor;
    r->top = top;
}

static void add_key_by_key(running *r, const job *j, const query *q, const float *dots, int first, int keys) {
    for (int i = 0; i < keys; i++) {
        float bias = q->mask ? q->slope * q->mask[first + i] : 0, score = dots[i] * j->scale, weight = 1;
        if (bias == -INFINITY) continue;
        score = (j->softcap ? j->softcap * X64(tanhf)(score) : score) + bias;
        if (score > r->top) rescale(r, score, j->v_size);
        else weight = expf(score - r->top);
        const float *values = j->value_tile + (size_t)i * j->v_size;
        MAP(r->sums, j->v_size, AT(r->sums) + AT(values) * weight);
        r->total += weight;
    }
}

/* sums += factors x rows, in the order of the rows. */
static void add_rows(float *sums, int width, const float *factors, const float *rows, int count) {
    enum { HELD = 4 };
    int at = 0;
    for (; at + HELD * LANES <= width; at += HELD * LANES) {
        vf held[HELD];
        UNROLL for (int v = 0; v < HELD; v++) held[v] = load_vf(sums + at + v * LANES);
        for (int i = 0; i < count; i++)
            UNROLL for (int v = 0; v < HELD; v++) held[v] += load_vf(rows + (size_t)i * width + at + v * LANES) * factors[i];
        UNROLL for (int v = 0; v < HELD; v++) store_vf(sums + at + v * LANES, held[v]);
    }
    for (int i = 0; i < count; i++)
        MAP(sums + at, width - at, AT(sums + at) + AT(rows + (size_t)i * width + at) * factors[i]);
}

static void add_whole_tile(running *r, const job *j, const query *q, float *scores, int first, int keys) {
    MAP(scores, keys, AT(scores) * j->scale);
    for (int i = 0; j->softcap && i < keys; i++) scores[i] = X64(tanhf)(scores[i]) * j->softcap;
    if (q->mask) MAP(scores, keys, AT(scores) + AT(q->mask + first) * q->slope);
    for (int i = keys; i < TILE; i++) scores[i] = -INFINITY;
    float top = largest(scores, TILE);
    if (top == -INFINITY) return;
    if (top > r->top) rescale(r, top, j->v_size);
    r->total = (float)(r->total + exponentiate(scores, TILE, r->top));
    add_rows(r->sums, j->v_size, scores, j->value_tile, keys);
}

static bool sees_any(const query *q, int first, int keys) {
    for (int i = 0; q->mask && i < keys; i++)
        if (q->mask[first + i] != -INFINITY) return true;
    return !q->mask;
}

/* The tiled order sums in float32, so a lane holds a key. */
static void dots_in_float32(const job *j, int first, int keys, const bool *sees, float dots[QUERIES * TILE]) {
    if (keys < TILE) memset(j->key_tile, 0, (size_t)j->k * TILE * sizeof(float));
    for (int i = 0; i < keys; i++) {
        j->keys.type->widen(j->keys.rows + (size_t)(first + i) * j->keys.stride, j->row, j->k);
        for (int e = 0; e < j->k; e++) j->key_tile[(size_t)e * TILE + i] = j->row[e];
    }
    memset(dots, 0, (size_t)j->count * TILE * sizeof(float));
    for (int n = 0; n < j->count; n++)
        if (sees[n]) add_rows(dots + n * TILE, TILE, j->prepared + (size_t)n * j->k, j->key_tile, j->k);
}

static void dots_as_in_a_matmul(const job *j, int first, int keys, float dots[QUERIES * TILE]) {
    const cache *from = &j->keys;
    for (int i = 0; i < keys; i++)
        memcpy((char *)j->key_tile + i * from->row_bytes, from->rows + (size_t)(first + i) * from->stride, from->row_bytes);
    from->type->multiply(j->prepared, j->key_tile, NULL, dots, j->count, keys, j->k);
}

/* Starts each query's softmax afresh, and takes it through the keys from `begin` up to `end`. */
static void attend(const job *j, running *all, int64_t begin, int64_t end) {
    for (int n = 0; n < j->count; n++) {
        all[n].top = -INFINITY, all[n].total = 0;
        memset(all[n].sums, 0, (size_t)j->v_size * sizeof(float));
    }
    for (int64_t first = begin; first < end; first += TILE) {
        int keys = at_most(TILE, end - first);
        bool sees[QUERIES], is_seen = false;
        for (int n = 0; n < j->count; n++) is_seen |= sees[n] = sees_any(&j->queries[n], first, keys);
        if (!is_seen) continue;
        float dots[QUERIES * TILE];
        if (j->is_tiled) dots_in_float32(j, first, keys, sees, dots);
        else dots_as_in_a_matmul(j, first, keys, dots);
        for (int i = 0; i < keys; i++) {
            const char *row = j->values.rows + (size_t)(first + i) * j->values.stride;
            j->values.type->widen(row, j->value_tile + (size_t)i * j->v_size, j->v_size);
        }
        for (int n = 0; n < j->count; n++) {
            if (sees[n] && j->is_tiled) add_whole_tile(&all[n], j, &j->queries[n], dots + n * TILE, first, keys);
            else if (sees[n]) add_key_by_key(&all[n], j, &j->queries[n], dots + n * keys, first, keys);
        }
    }
}

static void add_sinks(const job *j, running *all) {
    for (int n = 0; n < j->count; n++) {
        float sink = j->queries[n].sink;
        if (sink == -INFINITY) continue;
        if (sink > all[n].top) rescale(&all[n], sink, j->v_size);
        all[n].total += expf(sink - all[n].top);
    }
}

static void merge(running *into, const running *part, int v_size) {
    if (part->total == 0) return;
    rescale(into, fmaxf(into->top, part->top), v_size);
    float factor = expf(part->top - into->top);
    MAP(into->sums, v_size, AT(into->sums) + AT(part->sums) * factor);
    into->total += part->total * factor;
}

/* The sinks go with the first part. */
static void attend_in_parts(const job *j, running *all, float *part_sums, int keys, int parts) {
    running part[QUERIES];
    for (int n = 0; n < j->count; n++) part[n].sums = part_sums + (size_t)n * j->v_size;
    attend(j, all, 0, 0);
    for (int64_t begin = 0, step = ((int64_t)keys + parts - 1) / parts; begin < keys; begin += step) {
        attend(j, part, begin, at_most(keys, begin + step));
        if (!begin) add_sinks(j, part);
        for (int n = 0; n < j->count; n++) merge(&all[n], &part[n], j->v_size);
    }
}

static cache cache_of(const void *rows, int type, int size, int kv_heads) {
    size_t row_bytes = (size_t)size / TYPES[type].elements * TYPES[type].bytes;
    return (cache){&TYPES[type], rows, row_bytes, row_bytes * kv_heads};
}

size_t flash_attn_scratch(int k, int v_size) {
    return ((size_t)(QUERIES + TILE + 1) * k + (size_t)(QUERIES + TILE) * v_size) * sizeof(float) + SCRATCH_ALIGNMENT;
}

void flash_attn_f32(const float *q, const void *k_cache, const void *v_cache, const float *mask, const float *sinks,
                    float *out, void *scratch, int tokens, int heads, int kv_heads, int keys, int k, int v_size,
                    int k_type, int v_type, float scale, float max_bias, float softcap, int order) {
    bool has_float_paths = k_type == v_type && (k_type == PARITY_F16 || k_type == PARITY_F32);
    job j = {cache_of(k_cache, k_type, k, kv_heads), cache_of(v_cache, v_type, v_size, kv_heads), .k = k,
             .v_size = v_size, .scale = softcap ? scale / softcap : scale, .softcap = softcap,
             .is_tiled = has_float_paths && order == PARITY_ATTN_TILED};
    j.key_tile = (float *)((char *)scratch + -(uintptr_t)scratch % SCRATCH_ALIGNMENT);
    j.value_tile = j.key_tile + (size_t)TILE * k;
    float *part_sums = j.value_tile + (size_t)TILE * v_size;
    j.prepared = part_sums + (size_t)QUERIES * v_size;
    j.row = j.prepared + (size_t)QUERIES * k;
    size_t query_bytes = (size_t)k / j.keys.type->elements * j.keys.type->query_bytes;

    for (int kv_head = 0; kv_head < kv_heads; kv_head++) {
        int64_t group = heads / kv_heads;
        for (int64_t first = 0; (j.count = at_most(QUERIES, tokens * group - first)) > 0; first += QUERIES) {
            running all[QUERIES];
            for (int n = 0; n < j.count; n++) {
                size_t token = (first + n) / group, head = kv_head * group + (first + n) % group;
                j.queries[n] = (query){mask ? mask + token * keys : NULL, alibi_slope(max_bias, head, heads),
                                       sinks ? sinks[head] : -INFINITY};
                j.keys.type->prepare_query(q + (token * heads + head) * k, (char *)j.prepared + n * query_bytes, k);
                all[n].sums = out + (token * heads + head) * v_size;
            }
            if (has_float_paths && order > 0 && keys >= PARITY_ATTN_SPLIT_KEYS) {
                attend_in_parts(&j, all, part_sums, keys, order);
            } else {
                attend(&j, all, 0, keys);
                add_sinks(&j, all);
            }
            for (int n = 0; n < j.count; n++) {
                float reciprocal = all[n].total == 0 ? 0 : 1 / all[n].total;
                MAP(all[n].sums, v_size, AT(all[n].sums) * reciprocal);
            }
        }
        j.keys.rows += j.keys.row_bytes;
        j.values.rows += j.values.row_bytes;
    }
}
