/* Attention in each of llama.cpp's float orders. Queries that share a KV head go past the keys together, a tile of
 * keys at a time, so that each tile is widened once; every query still has sums of its own, in key order. Where there
 * are few queries, several KV heads take each tile in turn, so that the cache is read in the order of memory. */
#include <stdbool.h>

#include "decoder/alibi.h"
#include "decoder/exponential.h"
#include "decoder/x64_libm.h"

enum { TILE = 64, QUERIES = 96, MOST_GROUPS = 8, SCRATCH_ALIGNMENT = 64, CACHE_LINE = 64 };

enum { WIDENED_PER_FETCH = 4, ADDED_PER_FETCH = 16 }; /* rows */

/* add_rows keeps this many vectors of this many queries in registers. */
enum { HELD_VECTORS = 4, HELD_QUERIES = LANES == 16 ? 4 : 2 };

typedef void widen_row(const void *src, float *dst, int64_t n);
typedef void narrow_row(const float *src, void *dst, int64_t n);
typedef void product(const void *A, const void *B, const float *bias, float *C, int M, int N, int K);
typedef void float_product(const void *A, const void *B, const float *bias, float *C, int M, int N, int K,
                           size_t a_stride, size_t b_stride);

typedef struct {
    int elements, bytes, query_bytes; /* of a block */
    widen_row *widen;
    narrow_row *prepare_query;
    product *multiply;
    float_product *multiply_floats;
} cache_type;

static void widen_f32(const void *src, float *dst, int64_t n) { memcpy(dst, src, (size_t)n * sizeof *dst); }
static void keep_f32(const float *src, void *dst, int64_t n) { memcpy(dst, src, (size_t)n * sizeof *src); }

static const cache_type TYPES[] = {
    [PARITY_F32] = {1, 4, 4, widen_f32, keep_f32, NULL, gemm_nt_f32_f32},
    [PARITY_F16] = {1, 2, 4, dequant_f16, keep_f32, NULL, gemm_nt_f16_f32},
    [PARITY_BF16] = {1, 2, 2, dequant_bf16, quant_bf16, NULL, gemm_nt_bf16_bf16},
    [PARITY_F8_E4M3] = {1, 1, 4, dequant_f8_e4m3, keep_f32, NULL, gemm_nt_f8_e4m3_f32},
    [PARITY_Q4_0] = {32, 18, 34, dequant_q4_0, quant_q8_0, gemm_nt_q4_0_q8_0, NULL},
    [PARITY_Q4_1] = {32, 20, 36, dequant_q4_1, quant_q8_1, gemm_nt_q4_1_q8_1, NULL},
    [PARITY_Q5_0] = {32, 22, 34, dequant_q5_0, quant_q8_0, gemm_nt_q5_0_q8_0, NULL},
    [PARITY_Q5_1] = {32, 24, 36, dequant_q5_1, quant_q8_1, gemm_nt_q5_1_q8_1, NULL},
    [PARITY_Q8_0] = {32, 34, 34, dequant_q8_0, quant_q8_0, gemm_nt_q8_0_q8_0, NULL},
    [PARITY_IQ4_NL] = {32, 18, 34, dequant_iq4_nl, quant_q8_0, gemm_nt_iq4_nl_q8_0, NULL},
};

typedef struct {
    const cache_type *type;
    const char *rows; /* of one KV head */
    size_t row_bytes, stride;
} cache;

/* The keys and values of the next tile. A head's rows lie far apart, so the CPU does not fetch
 * them ahead by itself, and it drops prefetches that come in a burst. So each loop over the present tile asks for a
 * row now and then. */
typedef struct {
    cache keys, values; /* from the next row to ask for */
    int rows_left;
} lookahead;

INLINE void fetch_row(cache *from) {
    for (size_t at = 0; at < from->row_bytes; at += CACHE_LINE) __builtin_prefetch(from->rows + at);
    from->rows += from->stride;
}

INLINE void fetch_ahead(lookahead *ahead) {
    if (ahead->rows_left <= 0) return;
    ahead->rows_left--;
    fetch_row(&ahead->keys);
    fetch_row(&ahead->values);
}

/* A softmax under way: `sums` holds the values, weighted by exp(score - top). */
typedef struct {
    float top, total, *sums;
} running;

typedef struct {
    const char *mask;
    float slope, sink;
} query;

/* Some queries of one KV head. */
typedef struct {
    cache keys, values;
    int count;
    const query *queries;
    const char *prepared; /* the queries' rows, as the keys' type takes them */
} group;

/* Up to QUERIES queries, in groups. */
typedef struct {
    const int32_t *key_rows;
    int k, v_size, count, group_count;
    float scale, softcap;
    bool is_tiled, has_half_mask;
    query queries[QUERIES];
    group groups[MOST_GROUPS];
    float *prepared, *key_tile, *value_tile, *wide_keys, *scores, *part_sums;
    lookahead *ahead;
} job;

static int at_most(int limit, int64_t count) { return count < limit ? (int)count : limit; }
static size_t in_fours(int k) { return ((size_t)k + 3) / 4 * 4; }

static const char *row_of(const job *j, const cache *from, int64_t key) {
    if (j->key_rows) key = j->key_rows[key] < 0 ? 0 : j->key_rows[key];
    return from->rows + (size_t)key * from->stride;
}

static bool are_neighbours(const job *j, int64_t first, int keys) {
    return !j->key_rows || (j->key_rows[first] >= 0 && j->key_rows[first + keys - 1] - j->key_rows[first] == keys - 1);
}

static lookahead look_ahead(const job *j, const group *g, int64_t first, int keys) {
    if (keys <= 0 || !are_neighbours(j, first, keys)) return (lookahead){.rows_left = 0};
    lookahead ahead = {g->keys, g->values, keys};
    ahead.keys.rows = row_of(j, &g->keys, first);
    ahead.values.rows = row_of(j, &g->values, first);
    return ahead;
}

/* Rows are short, so for the usual cache a call for each would cost as much as the work. */
static void widen_rows(const job *j, const cache *from, int64_t first, int keys, int size, float *out, size_t width) {
    enum { USUAL_UNIT = 32 }; /* of head sizes */
    for (int i = 0; i < keys; i++, out += width) {
        const char *row = row_of(j, from, first + i);
        if (i % WIDENED_PER_FETCH == 0) fetch_ahead(j->ahead);
#if LANES > 1
        if (from->type == &TYPES[PARITY_F16] && size % USUAL_UNIT == 0) {
            for (int at = 0; at < size; at += USUAL_UNIT)
                UNROLL for (int e = 0; e < USUAL_UNIT; e += LANES)
                    store_vf(out + at + e, load_halves(row + 2 * (at + e)));
            continue;
        }
#endif
        from->type->widen(row, out, size);
    }
}

static void rescale(running *r, float top, int v_size) {
    float factor = expf(r->top - top);
    MAP(r->sums, v_size, AT(r->sums) * factor);
    r->total *= factor;
    r->top = top;
}

/* For each of a few queries, sums += factors x rows, in the order of the rows. */
INLINE void add_rows(int queries, float *const *sums, const float *const *factors, const float *rows, int count,
                     int width, lookahead *ahead) {
    int at = 0;
    for (; at + HELD_VECTORS * LANES <= width; at += HELD_VECTORS * LANES) {
        vf held[HELD_QUERIES][HELD_VECTORS];
        UNROLL for (int q = 0; q < queries; q++)
            UNROLL for (int v = 0; v < HELD_VECTORS; v++) held[q][v] = load_vf(sums[q] + at + v * LANES);
        for (int i = 0; i < count;) {
            fetch_ahead(ahead);
            for (const int end = at_most(count, i + ADDED_PER_FETCH); i < end; i++)
                UNROLL for (int q = 0; q < queries; q++)
                    UNROLL for (int v = 0; v < HELD_VECTORS; v++)
                        held[q][v] += load_vf(rows + (size_t)i * width + at + v * LANES) * factors[q][i];
        }
        UNROLL for (int q = 0; q < queries; q++)
            UNROLL for (int v = 0; v < HELD_VECTORS; v++) store_vf(sums[q] + at + v * LANES, held[q][v]);
    }
    for (int q = 0; at < width && q < queries; q++)
        for (int i = 0; i < count; i++)
            MAP(sums[q] + at, width - at, AT(sums[q] + at) + AT(rows + (size_t)i * width + at) * factors[q][i]);
}

static void add_rows_to_one(float *sums, const float *factors, const float *rows, int count, int width,
                            lookahead *ahead) {
    add_rows(1, &sums, &factors, rows, count, width, ahead);
}

static void add_rows_to_all(int queries, float *const *sums, const float *const *factors, const float *rows, int count,
                            int width, lookahead *ahead) {
    int q = 0;
    for (; q + HELD_QUERIES <= queries; q += HELD_QUERIES)
        add_rows(HELD_QUERIES, sums + q, factors + q, rows, count, width, ahead);
    for (; q < queries; q++) add_rows_to_one(sums[q], factors[q], rows, count, width, ahead);
}

/* How many of these keys there are up to the last one that the query sees. */
static int keys_in_sight(const job *j, const query *q, int64_t first, int keys) {
    const uint16_t hidden_half = 0xfc00;
    if (!q->mask) return keys;
    if (j->has_half_mask) while (keys && load_u16(q->mask + 2 * (first + keys - 1)) == hidden_half) keys--;
    else while (keys && load_f32(q->mask + 4 * (first + keys - 1)) == -INFINITY) keys--;
    return keys;
}

/* Turns dots into scores, and leaves in `bias` what the mask added. */
static void score(const job *j, const query *q, float *dots, float *bias, int64_t first, int keys) {
    MAP(dots, keys, AT(dots) * j->scale);
    for (int i = 0; j->softcap && i < keys; i++) dots[i] = X64(tanhf)(dots[i]) * j->softcap;
    if (!q->mask) return;
    if (j->has_half_mask) dequant_f16(q->mask + 2 * first, bias, keys);
    else widen_f32(q->mask + 4 * first, bias, keys);
    MAP(bias, keys, AT(bias) * q->slope);
    MAP(dots, keys, AT(dots) + AT(bias));
}

/* The values wait until a hidden key or a new largest score, and are then added in one run. */
static void add_key_by_key(running *r, const job *j, const query *q, float *scores, int64_t first, int keys) {
    float bias[TILE];
    score(j, q, scores, bias, first, keys);
    for (int i = 0; i < keys;) {
        if (q->mask && bias[i] == -INFINITY) {
            i++;
            continue;
        }
        const int start = i;
        if (scores[i] > r->top) {
            rescale(r, scores[i], j->v_size);
            r->total += scores[i++] = 1;
        }
        float top = r->top, total = r->total;
        for (; i < keys && !(scores[i] > top) && !(q->mask && bias[i] == -INFINITY); i++)
            total += scores[i] = expf(scores[i] - top);
        r->total = total;
        add_rows_to_one(r->sums, scores + start, j->value_tile + (size_t)start * j->v_size, i - start, j->v_size,
                        j->ahead);
    }
}

static void attend_key_by_key(const job *j, const group *g, running *all, const int *in_sight, int64_t first, int keys) {
    const cache_type *type = g->keys.type;
    const void *rows = row_of(j, &g->keys, first);
    size_t stride = g->keys.stride;
    if (j->key_rows || !type->multiply_floats) {
        rows = j->key_tile, stride = g->keys.row_bytes;
        for (int i = 0; i < keys; i++) memcpy((char *)j->key_tile + i * stride, row_of(j, &g->keys, first + i), stride);
    }
    if (type->multiply) type->multiply(g->prepared, rows, NULL, j->scores, g->count, keys, j->k);
    else
        type->multiply_floats(g->prepared, rows, NULL, j->scores, g->count, keys, j->k, j->k * type->query_bytes,
                              stride);
    for (int n = 0; n < g->count; n++)
        add_key_by_key(&all[n], j, &g->queries[n], j->scores + n * keys, first, in_sight[n]);
}

/* Turns a query's dots into the weights of its values. Returns false if it has none. */
static bool weigh_tile(running *r, const job *j, const query *q, float *scores, int64_t first, int keys) {
    float bias[TILE];
    score(j, q, scores, bias, first, keys);
    for (int i = keys; i < TILE; i++) scores[i] = -INFINITY;
    float top = largest(scores, TILE);
    if (top == -INFINITY) return false;
    if (top > r->top) rescale(r, top, j->v_size);
    r->total = (float)(r->total + exponentiate(scores, TILE, r->top));
    return true;
}

/* The tiled order sums a dot in float32, so a lane holds a key: key_tile becomes [k, TILE]. */
static void transpose_keys(const job *j, const group *g, int64_t first, int keys) {
    const size_t width = in_fours(j->k);
    for (int key = 0; key < TILE; key += LANES) {
        if (key + LANES > keys || width > (size_t)j->k) memset(j->wide_keys, 0, LANES * width * sizeof(float));
        widen_rows(j, &g->keys, first + key, at_most(LANES, keys - key), j->k, j->wide_keys, width);
        for (size_t e = 0; e < width; e += 4) {
            vf columns[4];
            load_four_columns(j->wide_keys + e, width, columns);
            UNROLL for (int i = 0; i < 4; i++) store_vf(j->key_tile + (e + i) * TILE + key, columns[i]);
        }
    }
}

static void attend_to_tile(const job *j, const group *g, running *all, const int *in_sight, int64_t first, int keys) {
    float *sums[QUERIES];
    const float *factors[QUERIES];
    int count = 0;
    transpose_keys(j, g, first, keys);
    for (int n = 0; n < g->count; n++) {
        if (!in_sight[n]) continue;
        sums[count] = memset(j->scores + n * TILE, 0, TILE * sizeof(float));
        factors[count++] = (const float *)g->prepared + (size_t)n * j->k;
    }
    add_rows_to_all(count, sums, factors, j->key_tile, j->k, TILE, j->ahead);
    count = 0;
    for (int n = 0; n < g->count; n++) {
        if (!in_sight[n] || !weigh_tile(&all[n], j, &g->queries[n], j->scores + n * TILE, first, keys)) continue;
        sums[count] = all[n].sums;
        factors[count++] = j->scores + n * TILE;
    }
    add_rows_to_all(count, sums, factors, j->value_tile, keys, j->v_size, j->ahead);
}

static void attend_in_group(const job *j, const group *g, running *all, int64_t first, int64_t end) {
    int keys = at_most(TILE, end - first), in_sight[QUERIES], most = 0;
    for (int n = 0; n < g->count; n++) {
        bool is_as_before = n && g->queries[n].mask == g->queries[n - 1].mask;
        in_sight[n] = is_as_before ? in_sight[n - 1] : keys_in_sight(j, &g->queries[n], first, keys);
        if (in_sight[n] > most) most = in_sight[n];
    }
    if (!most) return;
    if (!j->is_tiled) keys = most;
    *j->ahead = look_ahead(j, g, first + TILE, most == TILE ? at_most(TILE, end - first - TILE) : 0);
    widen_rows(j, &g->values, first, keys, j->v_size, j->value_tile, j->v_size);
    (j->is_tiled ? attend_to_tile : attend_key_by_key)(j, g, all, in_sight, first, keys);
}

/* Starts each query's softmax afresh, and takes it through the keys from `begin` up to `end`. */
static void attend(const job *j, running *all, int64_t begin, int64_t end) {
    for (int n = 0; n < j->count; n++) {
        all[n].top = -INFINITY, all[n].total = 0;
        memset(all[n].sums, 0, (size_t)j->v_size * sizeof(float));
    }
    for (int64_t first = begin; first < end; first += TILE)
        for (const group *g = j->groups; g < j->groups + j->group_count; g++)
            attend_in_group(j, g, all + (g->queries - j->queries), first, end);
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
static void attend_in_parts(const job *j, running *all, int keys, int parts) {
    running part[QUERIES];
    for (int n = 0; n < j->count; n++) part[n].sums = j->part_sums + (size_t)n * j->v_size;
    attend(j, all, 0, 0);
    for (int64_t begin = 0, step = ((int64_t)keys + parts - 1) / parts; begin < keys; begin += step) {
        attend(j, part, begin, at_most(keys, begin + step));
        if (!begin) add_sinks(j, part);
        for (int n = 0; n < j->count; n++) merge(&all[n], &part[n], j->v_size);
    }
}

static size_t row_bytes(int type, int size) { return (size_t)size / TYPES[type].elements * TYPES[type].bytes; }

static cache cache_of(parity_heads all, int size, int head) {
    const char *rows = (const char *)all.data + head * all.head_stride;
    return (cache){&TYPES[all.type], rows, row_bytes(all.type, size), all.row_stride};
}

static const char *row_at(parity_heads all, size_t token, size_t head) {
    return all.data ? (const char *)all.data + token * all.row_stride + head * all.head_stride : NULL;
}

size_t flash_attn_scratch(int k, int v_size) {
    size_t floats = (QUERIES + TILE + LANES) * in_fours(k) + (size_t)(QUERIES + TILE) * v_size + QUERIES * TILE;
    return floats * sizeof(float) + SCRATCH_ALIGNMENT;
}

static bool has_float_paths(const parity_attention *whole) {
    const int type = whole->k_cache.type;
    return type == whole->v_cache.type && (type == PARITY_F16 || type == PARITY_F32);
}

/* Adds one query to the job, in a new group if the last one is of another KV head. */
static void add_query(job *j, running *all, const parity_attention *whole, size_t token, int head, bool is_new_group) {
    const cache_type *type = &TYPES[whole->k_cache.type];
    const int n = j->count++, kv_head = head / (whole->heads / whole->kv_heads);
    char *prepared = (char *)j->prepared + (size_t)n * (j->k / type->elements) * type->query_bytes;
    if (is_new_group)
        j->groups[j->group_count++] = (group){cache_of(whole->k_cache, j->k, kv_head),
                                              cache_of(whole->v_cache, j->v_size, kv_head), 0, &j->queries[n], prepared};
    j->groups[j->group_count - 1].count++;
    j->queries[n] = (query){row_at(whole->mask, token, head), alibi_slope(whole->max_bias, head, whole->heads),
                            whole->sinks ? whole->sinks[head] : -INFINITY};
    type->prepare_query((const float *)row_at(whole->q, token, head), prepared, j->k);
    all[n].sums = whole->out + (token * whole->heads + head) * j->v_size;
}

/* Writes the outputs of the job's queries, and leaves it empty. */
static void finish(job *j, running *all, const parity_attention *whole) {
    if (has_float_paths(whole) && whole->order > 0 && whole->keys >= PARITY_ATTN_SPLIT_KEYS) {
        attend_in_parts(j, all, whole->keys, whole->order);
    } else {
        attend(j, all, 0, whole->keys);
        add_sinks(j, all);
    }
    for (int n = 0; n < j->count; n++) {
        float reciprocal = all[n].total == 0 ? 0 : 1 / all[n].total;
        MAP(all[n].sums, j->v_size, AT(all[n].sums) * reciprocal);
    }
    j->count = j->group_count = 0;
}

void flash_attn_part(const parity_attention *whole, int token_begin, int token_end, int head_begin, int head_end,
                     void *scratch) {
    const int k = whole->k, v_size = whole->v_size;
    lookahead ahead;
    job j = {.ahead = &ahead, .key_rows = whole->key_rows, .k = k, .v_size = v_size, .softcap = whole->softcap,
             .scale = whole->softcap ? whole->scale / whole->softcap : whole->scale,
             .is_tiled = has_float_paths(whole) && whole->order == PARITY_ATTN_TILED,
             .has_half_mask = whole->mask.type == PARITY_F16};
    j.scores = (float *)((char *)scratch + -(uintptr_t)scratch % SCRATCH_ALIGNMENT);
    j.key_tile = j.scores + QUERIES * TILE;
    j.value_tile = j.key_tile + TILE * in_fours(k);
    j.part_sums = j.value_tile + (size_t)TILE * v_size;
    j.prepared = j.part_sums + (size_t)QUERIES * v_size;
    j.wide_keys = j.prepared + (size_t)QUERIES * k;

    running all[QUERIES];
    for (int heads; head_begin < head_end; head_begin += heads) { /* those of one KV head at a time */
        const int sharing = whole->heads / whole->kv_heads;
        heads = at_most(sharing - head_begin % sharing, head_end - head_begin);
        const int64_t queries = (int64_t)(token_end - token_begin) * heads;
        if (j.count && (j.count + queries > QUERIES || j.group_count == MOST_GROUPS)) finish(&j, all, whole);
        for (int64_t n = 0; n < queries; n++) {
            if (j.count == QUERIES) finish(&j, all, whole);
            add_query(&j, all, whole, token_begin + n / heads, head_begin + n % heads, !n || !j.count);
        }
    }
    if (j.count) finish(&j, all, whole);
}

static parity_heads back_to_back(const void *data, int type, int size, int heads) {
    return (parity_heads){data, type, row_bytes(type, size) * heads, row_bytes(type, size)};
}

void flash_attn_f32(const float *q, const void *k_cache, const void *v_cache, const float *mask, const float *sinks,
                    float *out, void *scratch, int tokens, int heads, int kv_heads, int keys, int k, int v_size,
                    int k_type, int v_type, float scale, float max_bias, float softcap, int order) {
    const parity_attention whole = {
        .q = back_to_back(q, PARITY_F32, k, heads),
        .k_cache = back_to_back(k_cache, k_type, k, kv_heads),
        .v_cache = back_to_back(v_cache, v_type, v_size, kv_heads),
        .mask = {mask, PARITY_F32, row_bytes(PARITY_F32, keys), 0},
        .sinks = sinks, .out = out, .heads = heads, .kv_heads = kv_heads, .keys = keys, .k = k, .v_size = v_size,
        .order = order, .scale = scale, .max_bias = max_bias, .softcap = softcap,
    };
    if (kv_heads) flash_attn_part(&whole, 0, tokens, 0, heads, scratch);
}
