/* The ops that carry a state. A scan's task is one head of one sequence, which goes to the kernel token by token, so
 * that its operands may lie anywhere. The node holds the outputs, and then the states after the last few tokens, latest
 * first. */
#include "backend.h"

enum { CHANNELS_IN_A_TASK = 256, STATE_IDS = 6 /* the one source that holds no floats */ };

static bool has_dense_float_rows(const tensor *node) {
    for (int i = 0; i < STATE_IDS && node->src[i]; i++)
        if (!is_f32(node->src[i]) || !has_dense_rows(node->src[i])) return false;
    return is_f32(node);
}

static int64_t conv_tasks(const tensor *node, int threads) {
    return divide_up(node->ne[0], CHANNELS_IN_A_TASK) * node->ne[2];
}

/* ggml has each channel's earlier and new inputs in one row; the kernel wants the new ones by token. */
static void ssm_conv(const tensor *node, task t) {
    const tensor *windows = node->src[0], *weights = node->src[1];
    const int64_t parts = t.count / node->ne[2], sequence = t.index / parts,
                  first = t.index % parts * CHANNELS_IN_A_TASK;
    const int64_t channels = least(CHANNELS_IN_A_TASK, node->ne[0] - first), tokens = node->ne[1], k = weights->ne[0];
    const size_t one = sizeof(float), past = (k - 1) * one;
    const float *window = row_at(windows, (place){first, sequence, 0});
    float *x = room_for_floats(t.scratch, SLOT_X, tokens * channels),
          *out = room_for_floats(t.scratch, SLOT_OUT, tokens * channels);
    float *state = room(t.scratch, SLOT_Y, channels * past),
          *taps = room_for_floats(t.scratch, SLOT_WEIGHTS, channels * k);
    copy_strided(state, past, window, windows->nb[1], past, channels);
    copy_strided(taps, k * one, row_at(weights, (place){first, 0, 0}), weights->nb[1], k * one, channels);
    for (int64_t i = 0; i < tokens; i++)
        copy_strided(x + i * channels, one, window + k - 1 + i, windows->nb[1], one, channels);
    parity_ssm_conv_f32(x, state, taps, NULL, out, state, 1, tokens, channels, k, PARITY_ACTIVATION_NONE);
    float *destination = row_at(node, (place){0, sequence, 0});
    copy_strided(destination + first, node->nb[1], out, channels * one, channels * one, tokens);
}
const op ssm_conv_op = {.accepts = has_dense_float_rows, .tasks = conv_tasks, .run = ssm_conv};

/* `values` is the source that has the outputs' shape: [size, heads, tokens, sequences]. */
typedef struct {
    const tensor *node, *values;
    int64_t head, sequence, state_size;
    float *state;
} scan;

static scan begin_scan(const tensor *node, const tensor *values, task t, int64_t state_size) {
    float *states = (float *)node->data + row_count(values) * values->ne[0];
    return (scan){
        node, values, t.index % values->ne[1], t.index / values->ne[1], state_size, states + t.index * state_size};
}

static float *output_of(const scan *it, int64_t token) {
    const int64_t *ne = it->values->ne;
    return (float *)it->node->data + ((it->sequence * ne[2] + token) * ne[1] + it->head) * ne[0];
}

static void keep_snapshot(const scan *it, int64_t token) {
    const int64_t *ne = it->values->ne, back = ne[2] - 1 - token;
    if (back > 0 && back < it->node->op_params[0])
        memcpy(it->state + back * ne[1] * ne[3] * it->state_size, it->state, it->state_size * sizeof(float));
}

static bool accepts_ssm_scan(const tensor *node) {
    const tensor *x = node->src[1];
    return has_dense_float_rows(node) && is_dense(node->src[0]) && is_dense(node->src[3]) &&
           x->nb[1] == x->ne[0] * sizeof(float) && is_i32(node->src[STATE_IDS]);
}

static int64_t ssm_scan_tasks(const tensor *node, int threads) { return node->src[1]->ne[1] * node->src[1]->ne[3]; }

static void ssm_scan(const tensor *node, task t) {
    const tensor *states = node->src[0], *x = node->src[1], *dt = node->src[2], *a = node->src[3], *b = node->src[4];
    const scan it = begin_scan(node, x, t, states->ne[0] * states->ne[1]);
    const int32_t id = ((const int32_t *)node->src[STATE_IDS]->data)[it.sequence];
    const int64_t group = it.head / (x->ne[1] / b->ne[1]);
    memcpy(it.state, row_at(states, (place){0, it.head, id}), it.state_size * sizeof(float));
    for (int64_t token = 0; token < x->ne[2]; token++) {
        const place of_group = {group, token, it.sequence};
        const float *steps = row_at(dt, (place){token, it.sequence, 0});
        parity_ssm_scan_f32(row_at(x, (place){it.head, token, it.sequence}), steps + it.head, NULL,
                            row_at(a, (place){it.head, 0, 0}), row_at(b, of_group), row_at(node->src[5], of_group),
                            NULL, it.state, NULL, output_of(&it, token), it.state, 1, 1, 1, x->ne[0], 1, states->ne[0],
                            a->ne[0] == 1 ? PARITY_DECAY_HEAD : PARITY_DECAY_ELEMENT);
        keep_snapshot(&it, token);
    }
}
const op ssm_scan_op = {.accepts = accepts_ssm_scan, .tasks = ssm_scan_tasks, .run = ssm_scan};

static bool accepts_delta_net(const tensor *node) {
    return has_dense_float_rows(node) && is_dense(node->src[5]) && node->src[0]->ne[0] == node->src[2]->ne[0];
}

static int64_t delta_net_tasks(const tensor *node, int threads) { return node->src[2]->ne[1] * node->src[2]->ne[3]; }

static const float *shared_row(const tensor *t, const scan *it, int64_t token) {
    return row_at(t, (place){it->head % t->ne[1], token, it->sequence / (it->values->ne[3] / t->ne[3])});
}

static void delta_net(const tensor *node, task t) {
    const tensor *values = node->src[2], *gates = node->src[3];
    const int64_t k = values->ne[0];
    const scan it = begin_scan(node, values, t, k * k);
    memcpy(it.state, (const float *)node->src[5]->data + t.index * k * k, k * k * sizeof(float));
    for (int64_t token = 0; token < values->ne[2]; token++) {
        const place at = {it.head, token, it.sequence};
        parity_gated_delta_net_f32(shared_row(node->src[0], &it, token), shared_row(node->src[1], &it, token),
                                   row_at(values, at), row_at(gates, at), row_at(node->src[4], at), it.state,
                                   output_of(&it, token), it.state, 1, 1, 1, 1, k,
                                   gates->ne[0] == 1 ? PARITY_DECAY_HEAD : PARITY_DECAY_ELEMENT, PARITY_GROUPING_TILED);
        keep_snapshot(&it, token);
    }
}
const op delta_net_op = {.accepts = accepts_delta_net, .tasks = delta_net_tasks, .run = delta_net};
