/* Dot products by other arithmetic than llama.cpp's. All but the half-precision sum are sound. */
#include "gemm.h"

/* The activations are made unsigned, and the offset is taken out in float. */
float offset_removed_in_float(const q8_0 *w, const q8_0 *x, int k) {
    float sum = 0, offset = 0;
    EACH(b, k / 32) {
        int whole = 0, weights = 0;
        float scale = halves[w[b].d] * halves[x[b].d];
        EACH(j, 32) whole += (x[b].qs[j] + 128) * w[b].qs[j], weights += w[b].qs[j];
        sum += scale * whole, offset += scale * weights;
    }
    return sum - 128 * offset;
}

float sixteen_bit_activations(const q8_0 *w, const float *x, int k) {
    float sum = 0;
    for (int b = 0; b < k / 32; b++, x += 32) {
        float d = largest_size(x, 32) / 32767;
        int whole = 0;
        EACH(j, 32) whole += w[b].qs[j] * (d ? (int)rintf(x[j] / d) : 0);
        sum += halves[w[b].d] * d * whole;
    }
    return sum;
}

float asymmetric_activations(const q8_0 *w, const float *x, int k) {
    float sum = 0;
    for (int b = 0; b < k / 32; b++, x += 32) {
        float low = x[0], high = x[0];
        EACH(j, 32) low = x[j] < low ? x[j] : low, high = x[j] > high ? x[j] : high;
        float d = (high - low) / 255;
        int whole = 0, weights = 0;
        EACH(j, 32) whole += w[b].qs[j] * (d ? (int)rintf((x[j] - low) / d) : 0), weights += w[b].qs[j];
        sum += halves[w[b].d] * (d * whole + low * weights);
    }
    return sum;
}

static float as_f16(float value) { return halves[narrow(value)]; }

static float as_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return from_bits((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

static float narrow_dot(const q8_0 *w, const float *x, int k, float (*narrowed)(float)) {
    float sum = 0;
    EACH(i, k) sum += narrowed(halves[w[i / 32].d] * w[i / 32].qs[i % 32]) * narrowed(x[i]);
    return sum;
}

float operands_in_f16(const q8_0 *w, const float *x, int k) { return narrow_dot(w, x, k, as_f16); }
float operands_in_bf16(const q8_0 *w, const float *x, int k) { return narrow_dot(w, x, k, as_bf16); }

/* llama.cpp's x64 build sums in double. */
float float_sum(const float *w, const float *x, int k) {
    float lanes[8] = {0}, sum = 0;
    EACH(i, k) lanes[i % 8] += w[i] * x[i];
    EACH(j, 8) sum += lanes[j];
    return sum;
}

float half_accumulator(const q8_0 *w, const q8_0 *x, int k) {
    float sum = 0;
    EACH(b, k / 32) sum = as_f16(sum + dot(w, x, b, b + 1));
    return sum;
}

float half_lanes(const half *w, const float *x, int k) {
    float lanes[8] = {0}, sum = 0;
    EACH(i, k) lanes[i % 8] = as_f16(lanes[i % 8] + halves[w[i]] * as_f16(x[i]));
    EACH(j, 8) sum += lanes[j];
    return sum;
}
