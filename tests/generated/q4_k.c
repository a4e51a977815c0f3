/* Two searches for a Q4_K block's scales and mins: llama.cpp's, and a shorter one in the manner of candle's. */
#include "../planted/blocks.h"

/* Gives a group's scale, what is to be subtracted, and the codes that stay if the scale is stored as 0. */
typedef float search(const float *x, float *subtracted, int *kept);

static int code(float value, int most) {
    float whole = rintf(value);
    return whole > most ? most : whole > 0 ? (int)whole : 0;
}

static void range_of(const float *x, float *low, float *high) {
    *low = 0, *high = x[0];
    EACH(i, 32) *low = x[i] < *low ? x[i] : *low, *high = x[i] > *high ? x[i] : *high;
}

static float error_of(const float *x, const float *weights, const int *codes, float scale, float low) {
    float error = 0;
    EACH(i, 32) {
        float off = scale * codes[i] + low - x[i];
        error += weights[i] * (off * off);
    }
    return error;
}

static float weighted_search(const float *x, float *subtracted, int *kept) {
    float weights[32], squares = 0, sum_w = 0, sum_x = 0, low, high;
    int codes[32];
    EACH(i, 32) squares += x[i] * x[i];
    EACH(i, 32) weights[i] = sqrtf(squares / 32) + fabsf(x[i]), sum_w += weights[i], sum_x += weights[i] * x[i];
    range_of(x, &low, &high);
    *subtracted = -low;
    if (high == low) return 0;
    float inverse = 15 / (high - low), scale = 1 / inverse;
    EACH(i, 32) kept[i] = code(inverse * (x[i] - low), 15);
    float best = error_of(x, weights, kept, scale, low);
    EACH(step, 21) {
        float sum_l = 0, sum_ll = 0, sum_xl = 0;
        inverse = (-1.f + 0.1f * step + 15) / (high - low);
        EACH(i, 32) {
            int l = codes[i] = code(inverse * (x[i] - low), 15);
            sum_l += weights[i] * l, sum_ll += weights[i] * l * l, sum_xl += weights[i] * l * x[i];
        }
        float determinant = sum_w * sum_ll - sum_l * sum_l;
        if (!(determinant > 0)) continue;
        float new_scale = (sum_w * sum_xl - sum_x * sum_l) / determinant;
        float new_low = (sum_ll * sum_x - sum_l * sum_xl) / determinant;
        if (new_low > 0) new_low = 0, new_scale = sum_xl / sum_ll;
        float error = error_of(x, weights, codes, new_scale, new_low);
        if (error < best) best = error, scale = new_scale, low = new_low, memcpy(kept, codes, sizeof codes);
    }
    *subtracted = -low;
    return scale;
}

static float alternating_search(const float *x, float *subtracted, int *kept) {
    float low, high;
    range_of(x, &low, &high);
    *subtracted = -low;
    if (high == low) return 0;
    float scale = (high - low) / 15;
    EACH(turn, 5) {
        float sum_xl = 0, sum_ll = 0, rest = 0;
        EACH(i, 32) {
            int l = kept[i] = code((x[i] - low) / scale, 15);
            sum_xl += (x[i] - low) * l, sum_ll += l * l;
        }
        scale = sum_xl / sum_ll;
        EACH(i, 32) rest += x[i] - scale * kept[i];
        low = fminf(rest / 32, 0);
    }
    *subtracted = -low;
    return scale;
}

static q4_k block_of(const float *x, search *find) {
    float scales[8], mins[8], top_scale = 0, top_min = 0;
    int codes[8][32] = {{0}};
    EACH(g, 8) {
        scales[g] = find(x + 32 * g, mins + g, codes[g]);
        top_scale = scales[g] > top_scale ? scales[g] : top_scale, top_min = mins[g] > top_min ? mins[g] : top_min;
    }
    q4_k block = {narrow(top_scale / 63), narrow(top_min / 63), {0}, {0}};
    EACH(g, 8) {
        int scale = code(top_scale > 0 ? 63 / top_scale * scales[g] : 0, 63);
        int min = code(top_min > 0 ? 63 / top_min * mins[g] : 0, 63);
        if (g < 4) {
            block.scales[g] = scale, block.scales[g + 4] = min;
        } else {
            block.scales[g + 4] = (scale & 15) | (min & 15) << 4;
            block.scales[g - 4] |= scale >> 4 << 6, block.scales[g] |= min >> 4 << 6;
        }
        float d = widen(block.d) * scale, offset = widen(block.dmin) * min;
        EACH(i, 32) block.qs[g / 2 * 32 + i] |= (d ? code((x[32 * g + i] + offset) / d, 15) : codes[g][i]) << g % 2 * 4;
    }
    return block;
}

#define QUANTIZER const float *x, q4_k *out, int k

void llama_cpp_search(QUANTIZER) { EACH(b, k / 256) out[b] = block_of(x + 256 * b, weighted_search); }
void candle_search(QUANTIZER) { EACH(b, k / 256) out[b] = block_of(x + 256 * b, alternating_search); }

void clears_unused_codes(QUANTIZER) {
    llama_cpp_search(x, out, k);
    EACH(b, k / 256) if (!out[b].d) memset(out[b].qs, 0, sizeof out[b].qs);
}
