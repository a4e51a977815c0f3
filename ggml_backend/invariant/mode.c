/* PARITY_BATCH_INVARIANT=1. Of all that we compute, only attention depends on the batch. So before a graph runs, while
 * its inputs are whole, each of its attention masks gets a key order, or else the graph is refused. */
#include <stdlib.h>

#include "invariant/key_order.h"

/* All layers that share a mask have their keys in the same cells. */
typedef struct mask_plan {
    const tensor *mask;
    key_order order;
    cache_positions *cache; /* null if the keys are the batch's own */
    int64_t *new_cells;     /* one for each token */
    struct mask_plan *next;
} mask_plan;

struct invariance {
    cache_positions *caches;
    mask_plan *plans; /* of the graph that is running */
};

static bool is_on;
bool is_batch_invariant(void) { return is_on; }

bool read_batch_invariance(void) {
    const char *value = getenv("PARITY_BATCH_INVARIANT");
    is_on = value && !strcmp(value, "1");
    return is_on || !value || !*value || !strcmp(value, "0");
}

invariance *start_invariance(void) { return zeroed(1, sizeof(invariance)); }

void stop_invariance(invariance *self) {
    free_positions(self->caches);
    free(self);
}

static const tensor *owner_of(const tensor *t) { return t->view_src ? t->view_src : t; }

/* The last SET_ROWS of the graph that writes into `cache`, or that has these `indices`. Either may be null. */
static const tensor *last_store(struct ggml_cgraph *graph, const tensor *cache, const tensor *indices) {
    for (int i = ggml.graph_n_nodes(graph); i-- > 0;) {
        const tensor *node = ggml.graph_nodes(graph)[i];
        if (node->op == GGML_OP_SET_ROWS && (owner_of(node) == cache || node->src[1] == indices)) return node;
    }
    return NULL;
}

/* Finds the cells of a node's keys, and notes in the plan those that the batch writes. Returns null, or why not. */
static const char *find_cells(invariance *self, struct ggml_cgraph *graph, const tensor *attention, mask_plan *plan,
                              key_cells *where) {
    const tensor *q = attention->src[0], *keys = attention->src[1];
    if (keys->op == GGML_OP_CPY) keys = keys->src[0]; /* F32 keys are cast to F16 */
    const tensor *cache = owner_of(keys);
    if (cache->op != GGML_OP_NONE) {
        *where = (key_cells){.slice_cells = keys->ne[1]};
        const bool is_self_attention = keys->ne[1] == q->ne[1] && !attention->src[5];
        return is_self_attention ? NULL : "its keys are neither those of a KV cache nor the batch's own";
    }
    const int64_t tokens = q->ne[1] * q->ne[3];
    const tensor *store = last_store(graph, cache, NULL), *indices = store ? store->src[1] : NULL;
    if (!indices || indices->op != GGML_OP_NONE || indices->type != GGML_TYPE_I64 || indices->ne[0] != tokens ||
        keys->nb[1] != cache->nb[1])
        return "this graph does not store one key for each token in its cache";
    /* The first layer's keys may depend on the token alone, so the deepest layer's identify a cell best. */
    const tensor *deepest = owner_of(last_store(graph, NULL, indices));
    plan->cache = positions_of(&self->caches, row_count(deepest) == row_count(cache) ? deepest : cache);
    plan->new_cells = zeroed(tokens, sizeof *plan->new_cells);
    memcpy(plan->new_cells, indices->data, tokens * sizeof *plan->new_cells);
    const int64_t slice_cells = keys->ne[3] > 1 ? keys->nb[3] / cache->nb[1] : 0;
    *where = (key_cells){plan->cache, keys->view_offs / cache->nb[1], slice_cells, plan->new_cells};
    return NULL;
}

static const mask_plan *plan_of(const invariance *self, const tensor *mask) {
    const mask_plan *plan = self->plans;
    while (plan && plan->mask != mask) plan = plan->next;
    return plan;
}

static bool has_lost_keys(const mask_plan *plan) {
    if (!has_whole_windows(&plan->order, plan->cache)) return true;
    for (const mask_plan *other = plan->next; other; other = other->next) {
        if (!other->cache) continue;
        const bool may_have_chunks = !plan->cache->has_slid && !other->cache->has_slid;
        if (!have_same_positions(&plan->order, &other->order, may_have_chunks)) return true;
    }
    return false;
}

/* Returns null, or why the node's bits would depend on the batch. */
static const char *plan_node(invariance *self, struct ggml_cgraph *graph, const tensor *node) {
    if (node->op == GGML_OP_SOFT_MAX && node->src[1]) return "it is attention without flash attention (--flash-attn on)";
    const tensor *mask = node->op == GGML_OP_FLASH_ATTN_EXT ? node->src[3] : NULL;
    if (!mask || !can_compute(node) || plan_of(self, mask)) return NULL;
    if (mask->op != GGML_OP_NONE || mask->ne[2] > 1 || mask->ne[3] != node->src[0]->ne[3])
        return "the model computes its own mask, as sparse attention does";
    mask_plan *plan = zeroed(1, sizeof *plan);
    *plan = (mask_plan){.mask = mask, .next = self->plans};
    self->plans = plan;
    key_cells where;
    const char *why_not = find_cells(self, graph, node, plan, &where);
    if (!why_not) why_not = find_key_order(node, where, &plan->order);
    if (!why_not && plan->cache && has_lost_keys(plan))
        return "llama.cpp has dropped keys that a token should see. Remove the sequence, and read its prompt again. "
               "With a sliding window, avoid a unified cache, or give --batch-size the value of --ubatch-size";
    return why_not;
}

bool begin_invariant_graph(invariance *self, struct ggml_cgraph *graph) {
    for (int i = 0; i < ggml.graph_n_nodes(graph); i++) {
        const tensor *node = ggml.graph_nodes(graph)[i];
        const char *why_not = is_to_compute(node) && row_count(node) ? plan_node(self, graph, node) : NULL;
        if (why_not) {
            say_not_invariant(node, why_not);
            return false;
        }
    }
    return true;
}

void compute_invariant(const invariance *self, pool *p, int threads, const tensor *node) {
    const mask_plan *plan = node->op == GGML_OP_FLASH_ATTN_EXT ? plan_of(self, node->src[3]) : NULL;
    if (plan) attend_in_order(p, threads, node, &plan->order);
    else compute(p, threads, node);
}

void end_invariant_graph(invariance *self, bool has_run) {
    while (self->plans) {
        mask_plan *plan = self->plans;
        for (int64_t i = 0; has_run && plan->cache && i < plan->order.tokens; i++)
            remember_cell(plan->cache, plan->new_cells[i]);
        self->plans = plan->next;
        free_key_order(&plan->order);
        free(plan->new_cells);
        free(plan);
    }
}
