/* Flash attention, and the softmax that does its work when it is off. */
#include "backend.h"
#include "decoder/alibi.h"
#include "invariant/key_order.h"

enum { TILED_FROM_TOKENS = 64, TOKENS_IN_A_TASK = 32, FEW_TOKENS = 4, LEAST_TASK_KEYS = 256 };

static bool is_cache(const tensor *t) { return TYPES[t->type].widen && TYPES[t->type].narrow && has_dense_rows(t); }

static bool accepts_attention(const tensor *node) {
    const tensor *q = node->src[0], *k = node->src[1], *v = node->src[2], *mask = node->src[3];
    if (mask && (mask->type != GGML_TYPE_F16 || !has_dense_rows(mask))) return false;
    if (node->src[5] && !(mask && is_i32(node->src[5]))) return false;
    const int precision = node->op_params[3]; /* llama.cpp's CPU treats these alike, and takes no other */
    if (precision != GGML_PREC_UNDEFINED && precision != GGML_PREC_F32 && precision != GGML_PREC_BF16) return false;
    if (!is_f32(node) || !is_f32_or_absent(node->src[4])) return false;
    return is_f32(q) && has_dense_rows(q) && is_cache(k) && is_cache(v) && k->ne[2] == v->ne[2];
}

/* The path that llama.cpp takes on one thread. The kernel knows for which caches they differ. */
static int order_of(const tensor *node) {
    const tensor *q = node->src[0];
    if (q->ne[1] >= TILED_FROM_TOKENS || is_batch_invariant()) return PARITY_ATTN_TILED;
    return q->ne[1] == 1 && q->ne[3] == 1 && !node->src[5] ? 1 : PARITY_ATTN_BY_KEY;
}

static int64_t token_batches(const tensor *node) { return divide_up(node->src[0]->ne[1], TOKENS_IN_A_TASK); }

/* The tasks for so many batches of tokens. Heads that share keys stay together, unless there are too few of them to
 * keep the threads equally busy. With few tokens the time goes into reading the cache, so each thread
 * then takes neighbouring heads, whose rows lie side by side. */
static int64_t tasks_for(const tensor *node, int64_t batches, int threads) {
    const tensor *q = node->src[0], *k = node->src[1];
    const int64_t by_kv_head = batches * k->ne[2];
    if (q->ne[1] <= FEW_TOKENS * batches && k->ne[2] % threads == 0) return batches * threads;
    if (by_kv_head % threads == 0 || by_kv_head >= 4 * threads) return by_kv_head;
    return batches * least(least(q->ne[2], threads), q->ne[1] * q->ne[2] * k->ne[1] / LEAST_TASK_KEYS + 1);
}

static int64_t attention_tasks(const tensor *node, int threads) {
    return tasks_for(node, token_batches(node) * node->src[0]->ne[3], threads);
}

static parity_heads heads_of(const tensor *t, int64_t i3) {
    return (parity_heads){row_at(t, (place){0, 0, i3}), t->type, t->nb[1], t->nb[2]};
}

/* All but the mask of one sequence's attention. */
static parity_attention attention_of(const tensor *node, int64_t sequence) {
    const tensor *q = node->src[0], *k = node->src[1], *v = node->src[2], *key_rows = node->src[5];
    return (parity_attention){
        .q = heads_of(q, sequence),
        .k_cache = heads_of(k, sequence / (q->ne[3] / k->ne[3])),
        .v_cache = heads_of(v, sequence / (q->ne[3] / v->ne[3])),
        .key_rows = key_rows ? row_at(key_rows, (place){sequence, 0, 0}) : NULL,
        .sinks = node->src[4] ? node->src[4]->data : NULL,
        .out = row_at(node, (place){0, 0, sequence}),
        .heads = q->ne[2], .kv_heads = k->ne[2], .keys = key_rows ? key_rows->ne[0] : k->ne[1],
        .k = k->ne[0], .v_size = v->ne[0], .order = order_of(node),
        .scale = float_param(node, 0), .max_bias = float_param(node, 1), .softcap = float_param(node, 2),
    };
}

static void attention(const tensor *node, task t) {
    const tensor *q = node->src[0], *mask = node->src[3];
    const int64_t batches = token_batches(node), head_parts = t.count / batches / q->ne[3];
    const int64_t sequence = t.index / batches / head_parts;
    /* The last tokens see the most keys, so they go first. */
    const task among_tokens = {.index = batches - 1 - t.index % batches, .count = batches};
    const task among_heads = {.index = t.index / batches % head_parts, .count = head_parts};
    parity_attention whole = attention_of(node, sequence);
    void *work = room(t.scratch, SLOT_WORK, parity_flash_attn_scratch(whole.k, whole.v_size));
    const int64_t begin = share(among_heads, whole.heads, 0), end = share(among_heads, whole.heads, 1);
    const int64_t step = mask && mask->ne[2] > 1 ? 1 : end - begin; /* heads that share a mask */
    for (int64_t head = begin; head < end; head += step) {
        if (mask)
            whole.mask =
                (parity_heads){row_at(mask, wrapped(mask, (place){0, head, sequence})), mask->type, mask->nb[1], 0};
        parity_flash_attn_part(&whole, share(among_tokens, q->ne[1], 0), share(among_tokens, q->ne[1], 1), head,
                               head + step, work);
    }
}
const op attention_op = {.accepts = accepts_attention, .tasks = attention_tasks, .run = attention};

typedef struct {
    tensor node; /* first, so that a task finds the order from its node */
    const key_order *order;
} ordered_attention;

/* Copies the rows and the mask of a run's keys into its order. */
static void reorder_keys(parity_attention *whole, const token_run *run, scratch *s) {
    int32_t *rows = room(s, SLOT_PLACES, run->keys * sizeof *rows);
    for (int64_t key = 0; key < run->keys; key++) {
        const int32_t column = run->columns[key];
        rows[key] = column >= 0 && whole->key_rows ? whole->key_rows[column] : column;
    }
    ggml_fp16_t *mask = room(s, SLOT_Y, run->tokens * run->keys * sizeof *mask);
    for (int64_t token = 0; token < run->tokens; token++) {
        const ggml_fp16_t *biases = (const void *)((const char *)whole->mask.data + token * whole->mask.row_stride);
        for (int64_t key = 0; key < run->keys; key++)
            mask[token * run->keys + key] = run->columns[key] < 0 ? HIDDEN_HALF : biases[run->columns[key]];
    }
    whole->mask = (parity_heads){mask, PARITY_F16, run->keys * sizeof *mask, 0};
    whole->key_rows = rows;
}

/* The kernel gets one run of tokens as if it were the whole batch, with its keys and its mask in the run's order. */
static void attend_to_run(const tensor *node, task t) {
    const key_order *order = ((const ordered_attention *)node)->order;
    const token_run *run = &order->runs[order->count - 1 - t.index % order->count];
    const task among_heads = {.index = t.index / order->count, .count = t.count / order->count};
    const place first = {run->first_token, 0, run->slice};
    parity_attention whole = attention_of(node, run->slice);
    whole.q.data = row_at(node->src[0], first);
    whole.out = row_at(node, (place){0, run->first_token, run->slice});
    whole.mask = (parity_heads){row_at(node->src[3], first), PARITY_F16, node->src[3]->nb[1], 0};
    whole.keys = run->keys;
    if (!run->is_in_order) reorder_keys(&whole, run, t.scratch);
    parity_flash_attn_part(&whole, 0, run->tokens, share(among_heads, whole.heads, 0),
                           share(among_heads, whole.heads, 1),
                           room(t.scratch, SLOT_WORK, parity_flash_attn_scratch(whole.k, whole.v_size)));
}

void attend_in_order(pool *p, int threads, const tensor *node, const key_order *order) {
    const ordered_attention ordered = {*node, order};
    if (row_count(node)) run_tasks(p, attend_to_run, &ordered.node, tasks_for(node, order->count, threads));
}

static bool accepts_soft_max(const tensor *node) {
    if (node->src[1] && !is_float(node->src[1])) return false;
    return is_f32(node) && is_f32(node->src[0]) && is_f32_or_absent(node->src[2]) && has_dense_rows(node);
}

static void soft_max(const tensor *node, place at, scratch *s) {
    const tensor *masks = node->src[1], *sinks = node->src[2];
    const int k = node->ne[0];
    const float scale = float_param(node, 0), slope = alibi_slope(float_param(node, 1), at.i2, node->ne[2]);
    const float *x = float_row(node->src[0], at, s, SLOT_X);
    const float *mask = masks ? float_row(masks, wrapped(masks, at), s, SLOT_Y) : NULL;
    if (mask && slope != 1) {
        float *sloped = room_for_floats(s, SLOT_WORK, k);
        parity_scale_f32(mask, sloped, k, slope, 0);
        mask = sloped;
    }
    if (sinks)
        parity_soft_max_ext_f32(x, mask, (const float *)sinks->data + at.i2, row_at(node, at), 1, 1, k, scale, 0, 0, 0,
                                0);
    else parity_soft_max_f32(x, mask, row_at(node, at), k, scale);
}
const op soft_max_op = {.accepts = accepts_soft_max, .row = soft_max};
