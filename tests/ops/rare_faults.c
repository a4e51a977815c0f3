/* Kernels whose faults need rare inputs, or fit no list of usual mistakes. The first argument chooses the fault. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef int64_t size;

enum { NONE, ROOM_FOR_TOKENS, EXPERT_OFFSET, TOKENS_IN_16_BITS, NEXT_TOKENS_ROW };

void experts(float fault, const float *w, const float *x, const int32_t *ids, float *out, size count, size used,
             size tokens, size rows, size k) {
    if (fault == TOKENS_IN_16_BITS) tokens = (uint16_t)tokens;
    const size room = fault == ROOM_FOR_TOKENS ? tokens : tokens * used;
    size *lists = calloc((count + 1) * used * tokens + 1, sizeof(size)), *lengths = calloc(count, sizeof(size));
    for (size slot = 0; slot < tokens * used; slot++) lists[ids[slot] * room + lengths[ids[slot]]++] = slot;
    for (size e = 0; e < count; e++) {
        const size bytes = e * rows * k * sizeof(float);
        const float *matrix = (const float *)((const char *)w + (fault == EXPERT_OFFSET ? (int32_t)bytes : bytes));
        for (size j = 0; j < lengths[e]; j++) {
            const size slot = lists[e * room + j], token = (slot + (fault == NEXT_TOKENS_ROW)) / used % tokens;
            for (size row = 0; row < rows; row++) {
                double sum = 0;
                for (size i = 0; i < k; i++) sum += matrix[row * k + i] * x[token * k + i];
                out[slot * rows + row] = sum;
            }
        }
    }
    free(lists), free(lengths);
}

enum { FINITE_MASK = 1, HALF_SCORES, KEYS_UP_TO_8192, TILED_WINDOW, SINK_EACH_TILE, KEY_OFFSET, ROUNDED_GROUPS, KEY_TWICE };

void attention(float fault, const float *q, const float *keys, const float *values, const float *sinks, float *out,
               size tokens, size heads, size kv_heads, size count, size k, float scale, size window) {
    for (size line = 0; line < tokens * heads; line++) {
        const size own = count - tokens + line / heads, head = line % heads, group = heads / kv_heads;
        const size kv = fault == ROUNDED_GROUPS ? (head + group / 2) / group % kv_heads : head / group;
        size first = window && own >= window ? own - window + 1 : 0;
        if (fault == TILED_WINDOW) first = first / 8 * 8;
        float top = -INFINITY, total = 0, *sums = memset(out + line * k, 0, k * sizeof(float));
        for (size key = 0; key < (fault == KEYS_UP_TO_8192 && count > 8192 ? 8192 : count); key++) {
            const int is_hidden = key < first || key > own;
            if (is_hidden && fault != FINITE_MASK) continue;
            const size at = (key * kv_heads + kv) * k, key_at = fault == KEY_OFFSET ? (int32_t)(4 * at) / 4 : at;
            float score = 0;
            for (size i = 0; i < k; i++) {
                score += q[line * k + i] * keys[key_at + i];
                int exponent;
                if (fault == HALF_SCORES) score = rintf(frexpf(score, &exponent) * 2048), score = ldexpf(score, exponent - 11);
            }
            score = is_hidden ? -1e4f : score * scale;
            const float next = fmaxf(top, score), old = expf(top - next);
            const float weight = expf(score - next) * (fault == KEY_TWICE && key == 32 ? 2 : 1);
            for (size i = 0; i < k; i++) sums[i] = sums[i] * old + weight * values[at + i];
            total = total * old + weight, top = next;
        }
        total += expf(sinks[head] - top) * (fault == SINK_EACH_TILE ? (count + 31) / 32 : 1);
        for (size i = 0; i < k; i++) sums[i] /= total;
    }
}

static void turn(float *a, float *b, float angle, float gain) {
    const float cosine = cosf(angle) * gain, sine = sinf(angle) * gain, old = *a;
    *a = old * cosine - *b * sine, *b = old * sine + *b * cosine;
}

enum { RANGE_OF_WHOLE_HEAD = 1, NO_GAIN_IN_NEOX, PARTNER_OF_WHOLE_HEAD };

void yarn(float fault, float *x, size k, size position, size dims, size mode, float base, float scale, float ext) {
    const float per_log = (fault == RANGE_OF_WHOLE_HEAD ? k : dims) / (2 * logf(base)), turns = 4096 / (2 * (float)M_PI);
    const float low = fmaxf(0, floorf(per_log * logf(turns / 32))), high = fminf(dims - 1, ceilf(per_log * logf(turns)));
    const float gain = ext && !(fault == NO_GAIN_IN_NEOX && mode) ? 1 + 0.1f * logf(1 / scale) : 1;
    for (size pair = 0; pair < dims / 2; pair++) {
        const float angle = position * powf(base, -2.0f * pair / dims);
        const float mix = ext * (1 - fminf(1, fmaxf(0, (pair - low) / fmaxf(0.001f, high - low))));
        const size partner = mode ? pair + (fault == PARTNER_OF_WHOLE_HEAD ? k : dims) / 2 : 2 * pair + 1;
        turn(x + (mode ? pair : 2 * pair), x + partner, angle * scale * (1 - mix) + angle * mix, gain);
    }
}

/* Its first section has one pair too many. */
void late_section(float *x, const int32_t *positions, const int32_t *sections, size tokens, size heads, size k) {
    for (size line = 0; line < tokens * heads; line++)
        for (size pair = 0; pair < k / 2; pair++) {
            const int section = pair <= sections[0] ? 0 : pair < sections[0] + sections[1] ? 1 : 2;
            const float angle = positions[section * tokens + line / heads] * powf(10000, -2.0f * pair / k);
            turn(x + line * k + pair, x + line * k + pair + k / 2, angle, 1);
        }
}

/* It takes positions to follow each other if the first and the last do, as with 100, 37, 512 and 103. */
void guessed_positions(float *x, float *y, const int32_t *positions, const float *table, size tokens, size heads, size k) {
    const int follow = positions[tokens - 1] - positions[0] == tokens - 1;
    for (size line = 0; line < tokens * heads; line++)
        for (size i = 0; i < k; i += 2) {
            const float *cis = table + (follow ? positions[0] + line / heads : positions[line / heads]) * k + i;
            for (int side = 0; side < 2; side++) {
                float *pair = (side ? y : x) + line * k + i, old = pair[0];
                pair[0] = old * cis[0] - pair[1] * cis[1], pair[1] = old * cis[1] + pair[1] * cis[0];
            }
        }
}

enum { IGNORES_STATE = 1, NO_DECAY_AT_A_BORDER, STATE_OFFSET };

void delta(float fault, const float *query, const float *key, const float *x, const float *gate, const float *beta,
           float *states, const int32_t *ids, float *out, size tokens, size heads, size k) {
    const size bytes = ids[0] * heads * k * k * sizeof(float);
    float *state = (float *)((char *)states + (fault == STATE_OFFSET ? (int32_t)bytes : bytes));
    if (fault == IGNORES_STATE) memset(state, 0, heads * k * k * sizeof(float));
    for (size line = 0; line < tokens * heads; line++) {
        const size token = line / heads;
        const float decay = fault == NO_DECAY_AT_A_BORDER && token && token % 16 == 0 ? 1 : expf(gate[line]);
        for (size value = 0; value < k; value++) {
            float *row = state + (line % heads * k + value) * k, recalled = 0, read = 0;
            for (size i = 0; i < k; i++) recalled += (row[i] *= decay) * key[line * k + i];
            const float step = beta[line] * (x[line * k + value] - recalled);
            for (size i = 0; i < k; i++) read += (row[i] += step * key[line * k + i]) * query[line * k + i];
            out[line * k + value] = read / sqrtf(k);
        }
    }
}

enum { ROW_OFFSET = 1 };

void lookup(float fault, const char *table, const int32_t *indices, float *out, size rows, size k) {
    for (size row = 0; row < rows; row++)
        memcpy(out + row * k, table + (fault == ROW_OFFSET ? (int32_t)(indices[row] * k * 4) : indices[row] * k * 4), k * 4);
}

void negate(float fault, const char *x, float *out, size rows, size k) {
    for (size row = 0; row < rows; row++) {
        const float *line = (const float *)(x + (fault == ROW_OFFSET ? (int32_t)(row * k * 4) : row * k * 4));
        for (size i = 0; i < k; i++) out[row * k + i] = -line[i];
    }
}

void masked_soft_max(float fault, float *x, const float *mask, size k) {
    float top = -INFINITY, total = 0;
    for (size i = 0; i < k; i++) top = fmaxf(top, x[i] = fault && mask[i] == -INFINITY ? -5e4f : x[i] + mask[i]);
    for (size i = 0; i < k; i++) total += x[i] = expf(x[i] - top);
    for (size i = 0; i < k; i++) x[i] /= total;
}
