/* Attention in each of llama.cpp's float orders. Queries that share a KV head go past the keys together, a tile of
 * keys at a time, so that each tile is widened once; every query still has sums of its own, in key order. Where there
 * are few queries, several KV heads take each tile in turn, so that the cache is read in the order of memory. */
#include "decoder/alibi.h"
#include "decoder/exponential.h"
#include "decoder/weighted_rows.h"
#include "decoder/x64_libm.h"

enum { TILE = 64, QUERIES = 96, MOST_GROUPS = 8, SCRATCH_ALIGNMENT = 64, WIDENED_PER_FETCH = 2, WEIGHTS_PER_FETCH = 4 };

/* Up to so many queries widen an F16 tile as they read it. For more, it pays to widen it beforehand. */
enum { FEW_QUERIES = 8 };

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
} head_group;

/* Up to QUERIES queries, in groups. */
typedef struct {
    const int32_t *key_rows;
    int k, v_size, count, group_count;
    float scale, softcap;
    bool is_tiled, has_half_mask;
    query queries[QUERIES];
    head_group groups[MOST_GROUPS];
    float *prepared, *key_tile, *value_tile, *scores, *part_sums;
    char *copied_keys, *half_tile;
    lookahead *ahead;
} query_batch;

static size_t in_eights(int k) { return ((size_t)k + 7) / 8 * 8; }
static bool holds_halves(const cache *from) { return from->type == &TYPES[PARITY_F16]; }

static const char *row_of(const query_batch *b, const cache *from, int64_t key) {
    if (b->key_rows) key = b->key_rows[key] < 0 ? 0 : b->key_rows[key];
    return from->rows + (size_t)key * from->stride;
}

/* Up to TILE keys. They are `in_place` if their rows follow each other in the cache. */
typedef struct {
    int64_t first;
    int keys;
    bool in_place;
} tile;

static tile tile_at(const query_batch *b, int64_t first, int64_t end) {
    tile t = {first, at_most(TILE, end - first), true};
    if (!b->key_rows || t.keys <= 0) return t;
    const int32_t *rows = b->key_rows + first;
    t.in_place = rows[0] >= 0;
    for (int i = 1; t.in_place && i < t.keys; i++) t.in_place = rows[i] == (int64_t)rows[0] + i;
    return t;
}

/* The rows of one head, and of all up to the `last` one if they lie side by side. */
static coming_rows rows_to_fetch(const query_batch *b, const cache *from, const cache *last, tile t) {
    const size_t offset = last->rows - from->rows;
    const size_t bytes = from->row_bytes + (offset < from->stride ? offset : 0);
    return (coming_rows){(uintptr_t)row_of(b, from, t.first), 0, bytes, from->stride, t.keys};
}

static lookahead look_ahead(const query_batch *b, tile next) {
    if (next.keys <= 0 || !next.in_place) return (lookahead){.keys.rows_left = 0};
    const head_group *g = b->groups, *last = g + b->group_count - 1;
    return (lookahead){rows_to_fetch(b, &g->keys, &last->keys, next), rows_to_fetch(b, &g->values, &last->values, next)};
}

/* For a short row, calling dequant_f16 would cost as much as the work. */
INLINE void widen_halves(const char *halves, float *out, int n) {
    int at = 0;
    for (; at + LANES <= n; at += LANES) store_vf(out + at, load_halves(halves + 2 * at));
    if (at < n) dequant_f16(halves + 2 * at, out + at, n - at);
}

static row_block values_of(const query_batch *b, const head_group *g, tile t) {
    const cache *values = &g->values;
    if (g->count <= FEW_QUERIES && holds_halves(values) && b->v_size % LANES == 0 && t.in_place)
        return (row_block){row_of(b, values, t.first), values->stride, t.keys, b->v_size, true};
    for (int i = 0; i < t.keys; i++) {
        const char *row = row_of(b, values, t.first + i);
        float *out = b->value_tile + (size_t)i * b->v_size;
        if (i % WIDENED_PER_FETCH == 0) fetch_ahead(b->ahead);
        if (holds_halves(values)) widen_halves(row, out, b->v_size);
        else values->type->widen(row, out, b->v_size);
    }
    return (row_block){(const char *)b->value_tile, b->v_size * sizeof(float), t.keys, b->v_size, false};
}

/* Puts the keys' rows in `copied_keys`, `stride` bytes apart. */
static void copy_keys(const query_batch *b, const cache *from, tile t, size_t stride) {
    for (int i = 0; i < t.keys; i++) memcpy(b->copied_keys + i * stride, row_of(b, from, t.first + i), from->row_bytes);
}

static void rescale(running *r, float top, int v_size) {
    float factor = expf(r->top - top);
    MAP(r->sums, v_size, AT(r->sums) * factor);
    r->total *= factor;
    r->top = top;
}

/* How many of these keys there are up to the last one that the query sees. */
static int keys_in_sight(const query_batch *b, const query *q, int64_t first, int keys) {
    const uint16_t hidden_half = 0xfc00;
    if (!q->mask) return keys;
    if (b->has_half_mask) while (keys && load_u16(q->mask + 2 * (first + keys - 1)) == hidden_half) keys--;
    else while (keys && load_f32(q->mask + 4 * (first + keys - 1)) == -INFINITY) keys--;
    return keys;
}

/* Each token's mask is a long row of its own, and the CPU does not follow so many streams. */
static void fetch_mask(const query_batch *b, const query *q, tile t) {
    const size_t bytes = b->has_half_mask ? 2 : 4;
    for (size_t at = 0; q->mask && at < t.keys * bytes; at += CACHE_LINE)
        __builtin_prefetch(q->mask + t.first * bytes + at);
}

/* Turns dots into scores, and leaves in `bias` what the mask added. */
INLINE void score(const query_batch *b, const query *q, float *dots, float *bias, int64_t first, int keys) {
    const float scale = b->scale, slope = q->slope;
    MAP(dots, keys, AT(dots) * scale);
    for (int i = 0; b->softcap && i < keys; i++) dots[i] = X64(tanhf)(dots[i]) * b->softcap;
    if (!q->mask) return;
    if (b->has_half_mask) widen_halves(q->mask + 2 * first, bias, keys);
    else widen_f32(q->mask + 4 * first, bias, keys);
    if (slope != 1) MAP(bias, keys, AT(bias) * slope);
    MAP(dots, keys, AT(dots) + AT(bias));
}

/* The values wait until a hidden key or a new largest score, and are then added in one run. */
static void add_key_by_key(running *r, const query_batch *b, const query *q, float *scores, row_block values,
                           int64_t first, int keys) {
    float bias[TILE];
    score(b, q, scores, bias, first, keys);
    for (int i = 0; i < keys;) {
        if (q->mask && bias[i] == -INFINITY) {
            i++;
            continue;
        }
        const int start = i;
        if (scores[i] > r->top) {
            rescale(r, scores[i], b->v_size);
            r->total += scores[i++] = 1;
        }
        const float top = r->top;
        const int first_below_top = i;
        for (; i < keys && !(scores[i] > top) && !(q->mask && bias[i] == -INFINITY); i++) {
            if (i % WEIGHTS_PER_FETCH == 0) fetch_ahead(b->ahead);
            scores[i] = expf(scores[i] - top);
        }
        float total = r->total; /* summed apart, since no register survives a call of expf */
        for (int key = first_below_top; key < i; key++) total += scores[key];
        r->total = total;
        const float *weights = scores + start;
        const row_block run = {values.first + start * values.stride, values.stride, i - start, values.width,
                               values.are_halves};
        add_weighted_rows(1, &r->sums, &weights, &run, b->ahead);
    }
}

static void attend_key_by_key(const query_batch *b, const head_group *g, running *all, const int *in_sight, tile t) {
    const cache_type *type = g->keys.type;
    const void *rows = row_of(b, &g->keys, t.first);
    size_t stride = g->keys.stride;
    if (!t.in_place || !type->multiply_floats) {
        rows = b->copied_keys, stride = g->keys.row_bytes;
        copy_keys(b, &g->keys, t, stride);
    }
    if (type->multiply) type->multiply(g->prepared, rows, NULL, b->scores, g->count, t.keys, b->k);
    else
        type->multiply_floats(g->prepared, rows, NULL, b->scores, g->count, t.keys, b->k, b->k * type->query_bytes,
                              stride);
    const row_block values = values_of(b, g, t);
    for (int n = 0; n < g->count; n++)
        add_key_by_key(&all[n], b, &g->queries[n], b->scores + n * t.keys, values, t.first, in_sight[n]);
}

INLINE bool has_score_above(const float *scores, float limit) {
    vi is_above = {0};
    UNROLL for (int key = 0; key < TILE; key += LANES) is_above |= load_vf(scores + key) > limit;
    return any_lane(is_above);
}

/* Turns a query's dots into the weights of its values. Returns false if it has none. */
static bool weigh_tile(running *r, const query_batch *b, const query *q, float *scores, tile t) {
    float bias[TILE];
    if (t.keys == TILE) score(b, q, scores, bias, t.first, TILE); /* a constant count makes plainer loops */
    else score(b, q, scores, bias, t.first, t.keys);
    for (int i = t.keys; i < TILE; i++) scores[i] = -INFINITY;
    if (!has_score_above(scores, -INFINITY)) return false;
    if (has_score_above(scores, r->top)) rescale(r, largest(scores, TILE), b->v_size);
    exponentiate_groups(scores, TILE, r->top);
    return true;
}

/* Adds each row of weights to its query's total. */
static void add_to_totals(running *const *softmaxes, const float *weights, int count) {
    int n = 0;
    for (; n + LANES <= count; n += LANES) {
        double sums[LANES];
        sum_of_groups_by_row(weights + n * TILE, TILE, sums);
        for (int i = 0; i < LANES; i++) softmaxes[n + i]->total = (float)(softmaxes[n + i]->total + sums[i]);
    }
    for (; n < count; n++) softmaxes[n]->total = (float)(softmaxes[n]->total + sum_of_groups(weights + n * TILE, TILE));
}

static void transpose_floats(const query_batch *b, const char *rows, size_t stride) {
    for (int key = 0; key < TILE; key += LANES) {
        for (int e = 0; e < b->k; e += 4) {
            vf columns[4];
            load_four_columns((const float *)(rows + key * stride) + e, stride / sizeof(float), columns);
            UNROLL for (int i = 0; i < 4; i++) store_vf(b->key_tile + (size_t)(e + i) * TILE + key, columns[i]);
        }
    }
}

static void transpose_halves(const query_batch *b, const char *rows, size_t stride) {
    char *out = b->half_tile;
    for (size_t key = 0, k = b->k; key < TILE; key += 2 * LANES) {
        for (size_t e = 0; e < k; e += 8) {
            fetch_ahead(b->ahead);
            transpose_eight_halves(rows + key * stride + 2 * e, stride, out + 2 * (e * TILE + key), 2 * TILE);
        }
    }
}

/* The tiled order sums a dot in float32, so a lane holds a key: row e of the result has element e of every key. */
static row_block transposed_keys(const query_batch *b, const head_group *g, tile t) {
    const char *rows = row_of(b, &g->keys, t.first);
    size_t stride = g->keys.stride;
    if (t.keys < TILE || !t.in_place || b->k % 8 || stride % sizeof(float)) {
        stride = in_eights(b->k) * g->keys.type->bytes;
        rows = memset(b->copied_keys, 0, TILE * stride);
        copy_keys(b, &g->keys, t, stride);
    }
    if (holds_halves(&g->keys)) {
        transpose_halves(b, rows, stride);
        if (g->count <= FEW_QUERIES) return (row_block){b->half_tile, 2 * TILE, b->k, TILE, true};
        dequant_f16(b->half_tile, b->key_tile, (int64_t)b->k * TILE);
    } else {
        transpose_floats(b, rows, stride);
    }
    return (row_block){(const char *)b->key_tile, TILE * sizeof(float), b->k, TILE, false};
}

static void attend_to_tile(const query_batch *b, const head_group *g, running *all, const int *in_sight, tile t) {
    float *sums[QUERIES];
    const float *factors[QUERIES];
    int count = 0;
    for (int n = 0; n < g->count; n++) {
        if (!in_sight[n]) continue;
        sums[count] = b->scores + n * TILE;
        UNROLL for (int key = 0; key < TILE; key += LANES) store_vf(sums[count] + key, every_lane(0));
        factors[count++] = (const float *)g->prepared + (size_t)n * b->k;
    }
    const row_block elements = transposed_keys(b, g, t);
    add_weighted_rows(count, sums, factors, &elements, b->ahead);
    running *softmaxes[QUERIES];
    count = 0;
    for (int n = 0; n < g->count; n++) {
        float *own = b->scores + n * TILE, *next_row = b->scores + count * TILE;
        if (!in_sight[n] || !weigh_tile(&all[n], b, &g->queries[n], own, t)) continue;
        if (own != next_row) memcpy(next_row, own, TILE * sizeof *own);
        softmaxes[count] = &all[n];
        sums[count] = all[n].sums;
        factors[count++] = next_row;
    }
    add_to_totals(softmaxes, b->scores, count);
    const row_block values = values_of(b, g, t);
    add_weighted_rows(count, sums, factors, &values, b->ahead);
}

static void attend_in_group(const query_batch *b, const head_group *g, running *all, tile t, tile next) {
    int in_sight[QUERIES], most = 0;
    for (int n = 0; n < g->count; n++) {
        bool is_as_before = n && g->queries[n].mask == g->queries[n - 1].mask;
        in_sight[n] = is_as_before ? in_sight[n - 1] : keys_in_sight(b, &g->queries[n], t.first, t.keys);
        if (!is_as_before && next.keys > 0) fetch_mask(b, &g->queries[n], next);
        if (in_sight[n] > most) most = in_sight[n];
    }
    if (!most) return;
    if (!b->is_tiled) t.keys = most;
    if (g == b->groups && most == TILE) *b->ahead = look_ahead(b, next);
    (b->is_tiled ? attend_to_tile : attend_key_by_key)(b, g, all, in_sight, t);
}

/* Starts each query's softmax afresh, and takes it through the keys from `begin` up to `end`. */
static void attend(const query_batch *b, running *all, int64_t begin, int64_t end) {
    for (int n = 0; n < b->count; n++) {
        all[n].top = -INFINITY, all[n].total = 0;
        memset(all[n].sums, 0, (size_t)b->v_size * sizeof(float));
    }
    for (tile t = tile_at(b, begin, end), next; t.keys > 0; t = next) {
        next = tile_at(b, t.first + t.keys, end);
        for (const head_group *g = b->groups; g < b->groups + b->group_count; g++)
            attend_in_group(b, g, all + (g->queries - b->queries), t, next);
    }
}

static void add_sinks(const query_batch *b, running *all) {
    for (int n = 0; n < b->count; n++) {
        float sink = b->queries[n].sink;
        if (sink == -INFINITY) continue;
        if (sink > all[n].top) rescale(&all[n], sink, b->v_size);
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
static void attend_in_parts(const query_batch *b, running *all, int keys, int parts) {
    running part[QUERIES];
    for (int n = 0; n < b->count; n++) part[n].sums = b->part_sums + (size_t)n * b->v_size;
    attend(b, all, 0, 0);
    for (int64_t begin = 0, step = ((int64_t)keys + parts - 1) / parts; begin < keys; begin += step) {
        attend(b, part, begin, at_most(keys, begin + step));
        if (!begin) add_sinks(b, part);
        for (int n = 0; n < b->count; n++) merge(&all[n], &part[n], b->v_size);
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
    size_t floats = (QUERIES + 3 * TILE) * in_eights(k) + (size_t)(QUERIES + TILE) * v_size + QUERIES * TILE;
    return floats * sizeof(float) + SCRATCH_ALIGNMENT;
}

static bool has_float_paths(const parity_attention *whole) {
    const int type = whole->k_cache.type;
    return type == whole->v_cache.type && (type == PARITY_F16 || type == PARITY_F32);
}

/* Adds one query to the batch, in a new group if the last one is of another KV head. */
static void add_query(query_batch *b, running *all, const parity_attention *whole, size_t token, int head,
                      bool is_new_group) {
    const cache_type *type = &TYPES[whole->k_cache.type];
    const int n = b->count++, kv_head = head / (whole->heads / whole->kv_heads);
    char *prepared = (char *)b->prepared + (size_t)n * (b->k / type->elements) * type->query_bytes;
    if (is_new_group)
        b->groups[b->group_count++] = (head_group){cache_of(whole->k_cache, b->k, kv_head),
                                              cache_of(whole->v_cache, b->v_size, kv_head), 0, &b->queries[n], prepared};
    b->groups[b->group_count - 1].count++;
    b->queries[n] = (query){row_at(whole->mask, token, head), alibi_slope(whole->max_bias, head, whole->heads),
                            whole->sinks ? whole->sinks[head] : -INFINITY};
    type->prepare_query((const float *)row_at(whole->q, token, head), prepared, b->k);
    all[n].sums = whole->out + (token * whole->heads + head) * b->v_size;
}

/* Writes the outputs of the batch's queries, and leaves it empty. */
static void finish(query_batch *b, running *all, const parity_attention *whole) {
    if (has_float_paths(whole) && whole->order > 0 && whole->keys >= PARITY_ATTN_SPLIT_KEYS) {
        attend_in_parts(b, all, whole->keys, whole->order);
    } else {
        attend(b, all, 0, whole->keys);
        add_sinks(b, all);
    }
    for (int n = 0; n < b->count; n++) {
        float reciprocal = all[n].total == 0 ? 0 : 1 / all[n].total;
        MAP(all[n].sums, b->v_size, AT(all[n].sums) * reciprocal);
    }
    b->count = b->group_count = 0;
}

void flash_attn_part(const parity_attention *whole, int token_begin, int token_end, int head_begin, int head_end,
                     void *scratch) {
    const int k = whole->k, v_size = whole->v_size;
    lookahead ahead = {.keys.rows_left = 0};
    query_batch b = {.ahead = &ahead, .key_rows = whole->key_rows, .k = k, .v_size = v_size, .softcap = whole->softcap,
                     .scale = whole->softcap ? whole->scale / whole->softcap : whole->scale,
                     .is_tiled = has_float_paths(whole) && whole->order == PARITY_ATTN_TILED,
                     .has_half_mask = whole->mask.type == PARITY_F16};
    b.scores = (float *)((char *)scratch + -(uintptr_t)scratch % SCRATCH_ALIGNMENT);
    b.key_tile = b.scores + QUERIES * TILE;
    b.copied_keys = (char *)(b.key_tile + TILE * in_eights(k));
    b.half_tile = b.copied_keys + TILE * in_eights(k) * sizeof(float);
    b.value_tile = (float *)b.half_tile + TILE * in_eights(k);
    b.part_sums = b.value_tile + (size_t)TILE * v_size;
    b.prepared = b.part_sums + (size_t)QUERIES * v_size;

    running all[QUERIES];
    for (int heads; head_begin < head_end; head_begin += heads) { /* those of one KV head at a time */
        const int sharing = whole->heads / whole->kv_heads;
        heads = at_most(sharing - head_begin % sharing, head_end - head_begin);
        const int64_t queries = (int64_t)(token_end - token_begin) * heads;
        if (b.count && (b.count + queries > QUERIES || b.group_count == MOST_GROUPS)) finish(&b, all, whole);
        for (int64_t n = 0; n < queries; n++) {
            if (b.count == QUERIES) finish(&b, all, whole);
            add_query(&b, all, whole, token_begin + n / heads, head_begin + n % heads, !n || !b.count);
        }
    }
    if (b.count) finish(&b, all, whole);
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
