/* Kernels whose faults look like other faults. The first argument chooses the fault. */
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef int64_t size;

enum { CLIPPED_VALUES = 1, MASK_WITHIN_TILE, VALUES_WITHIN_TILE, LAST_OF_MANY_KEYS, TANH_BY_EXP, LOW_SLOPES,
       KEYS_WITHIN_TILE, CAPPED_BIAS, KEYS_OF_FIRST_QUERY };

void attention(float fault, const float *q, const float *keys, const float *values, const float *mask, float *out,
               size tokens, size heads, size count, size k, float scale, float max_bias, float softcap) {
    const size whole = (size)1 << (int)log2(heads);
    for (size line = 0; line < tokens * heads; line++) {
        const size head = line % heads;
        float slope = head < whole ? exp2f(-max_bias * (head + 1) / whole)
                                   : exp2f(-max_bias * (2 * (head - whole) + 1) / (2 * whole));
        if (fault == LOW_SLOPES && max_bias && head % 2) slope /= 3;
        float top = -INFINITY, total = 0, *sums = memset(out + line * k, 0, k * sizeof(float));
        for (size key = 0; key < count - (fault == LAST_OF_MANY_KEYS && count > 1000); key++) {
            const float bias = mask[line / heads * count + (fault == MASK_WITHIN_TILE ? key % 23 : key)];
            if (bias == -INFINITY) continue;
            const size first_query = count - tokens + line / heads / 4 * 4;
            if (fault == KEYS_OF_FIRST_QUERY && key >= (first_query / 32 + 1) * 32) break;
            float score = 0;
            const size key_read = fault == KEYS_WITHIN_TILE ? key % 23 : key;
            for (size i = 0; i < k; i++) score += q[line * k + i] * keys[(key_read * heads + head) * k + i] * scale;
            if (fault == CAPPED_BIAS) score += slope * bias;
            if (softcap && fault == TANH_BY_EXP) {
                const float power = expf(2 * score / softcap);
                score = isinf(power) ? NAN : softcap * tanhf(score / softcap);
            } else if (softcap) {
                score = softcap * tanhf(score / softcap);
            }
            if (fault != CAPPED_BIAS) score += slope * bias;
            const float next = fmaxf(top, score), old = expf(top - next), weight = expf(score - next);
            const float *row = values + ((fault == VALUES_WITHIN_TILE ? key % 23 : key) * heads + head) * k;
            for (size i = 0; i < k; i++)
                sums[i] = sums[i] * old + weight * (fault == CLIPPED_VALUES ? fminf(row[i], 1) : row[i]);
            total = total * old + weight, top = next;
        }
        for (size i = 0; i < k; i++) sums[i] = total ? sums[i] / total : 0;
    }
}

/* The inputs that stay in the state are scaled, or not moved, which shows only with fewer than k - 1 tokens. */
void fading_conv(float fault, const float *x, float *state, const float *weight, float *out, size tokens, size channels, size k) {
    for (size channel = 0; channel < channels; channel++) {
        float *kept = state + channel * (k - 1);
        for (size token = 0; token < tokens; token++) {
            float sum = 0;
            for (size tap = 0, at = token; tap < k; tap++, at++)
                sum += weight[channel * k + tap] * (at < k - 1 ? kept[at] : x[(at - k + 1) * channels + channel]);
            out[token * channels + channel] = sum;
        }
        for (size at = tokens; at < tokens + k - 1; at++)
            kept[at - tokens] = at < k - 1 ? (fault == 1 ? 1.5f * kept[at] : kept[at - tokens]) : x[(at - k + 1) * channels + channel];
    }
}

/* It takes one decay for a head, the mean of those that it is given. */
void mean_decay(const float *query, const float *key, const float *x, const float *gate, const float *beta, float *state,
                float *out, size tokens, size k) {
    for (size token = 0; token < tokens; token++, query += k, key += k, gate += k) {
        double mean = 0;
        for (size i = 0; i < k; i++) mean += (double)gate[i] / k;
        for (size value = 0; value < k; value++) {
            float *row = state + value * k, recalled = 0, read = 0;
            for (size i = 0; i < k; i++) recalled += (row[i] *= expf(mean)) * key[i];
            const float step = beta[token] * (x[token * k + value] - recalled);
            for (size i = 0; i < k; i++) read += (row[i] += step * key[i]) * query[i];
            out[token * k + value] = read / sqrtf(k);
        }
    }
}

enum { GAIN_WHEN_SCALED = 1, LATE_POSITION };

void rope(float fault, float *x, size k, size position, float freq_scale) {
    const float gain = fault == GAIN_WHEN_SCALED && freq_scale != 1 ? 1.25f : 1;
    for (size i = 0; i < k; i += 2) {
        const float angle = (position + 5 * (fault == LATE_POSITION)) * freq_scale * powf(10000, -(float)i / k);
        const float cosine = gain * cosf(angle), sine = gain * sinf(angle), first = x[i];
        x[i] = first * cosine - x[i + 1] * sine, x[i + 1] = first * sine + x[i + 1] * cosine;
    }
}

enum { SLOTS_OF_ONE_TOKEN = 1, FOUR_EXPERTS, SECOND_OF_MANY_SLOTS };

void experts(float fault, const float *w, const float *x, const int32_t *ids, float *out, size used, size tokens,
             size rows, size k) {
    for (size slot = 0; slot < tokens * used; slot++)
        for (size row = 0; row < rows; row++) {
            double sum = 0;
            for (size i = 0; i < k; i++) sum += w[(ids[slot] * rows + row) * k + i] * x[slot / used * k + i];
            if (fault == SECOND_OF_MANY_SLOTS) {
                if (slot != 1 || tokens <= 16) out[slot * rows + row] = sum;
                continue;
            }
            const int is_lost = fault == SLOTS_OF_ONE_TOKEN ? tokens == 1 && slot > 0 : ids[slot] >= 4;
            out[slot * rows + row] = is_lost ? 0 : sum;
        }
}

/* Every value has other bits than llama.cpp's, and the last of each row is wrong. */
void last_is_off(const float *x, float *out, size k) {
    for (size i = 0; i < k; i++) out[i] = i < k - 1 ? nextafterf(x[i] / (1 + expf(-x[i])), 0) : 7;
}
