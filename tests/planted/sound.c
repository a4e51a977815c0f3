/* Correct kernels, in orders that no llama.cpp has. None may be called wrong. */
#include "blocks.h"

#define DOT(name, w_type, x_type) float name(const w_type *w, const x_type *x, int k)

DOT(in_double, q8_0, q8_0) {
    double sum = 0;
    EACH(b, k / 32) sum += (double)widen(w[b].d) * widen(x[b].d) * q8_sum(w + b, x + b, 0, 32);
    return (float)sum;
}

DOT(backwards, q8_0, q8_0) {
    float sum = 0;
    for (int b = k / 32; b--;) sum += q8_term(w + b, x + b);
    return sum;
}

DOT(pairwise, q8_0, q8_0) {
    int first = k / 64;
    return first ? pairwise(w, x, 32 * first) + pairwise(w + first, x + first, k - 32 * first) : q8_term(w, x);
}

DOT(compensated, q8_0, q8_0) {
    float sum = 0, lost = 0;
    EACH(b, k / 32) {
        float term = q8_term(w + b, x + b) - lost, next = sum + term;
        lost = next - sum - term, sum = next;
    }
    return sum;
}

DOT(four_accumulators, q8_0, q8_0) {
    float sums[4] = {0};
    EACH(b, k / 32) sums[b % 4] += q8_term(w + b, x + b);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

DOT(sixteen_lanes, q8_0, q8_0) {
    float lanes[16] = {0};
    EACH(b, k / 32) EACH(i, 16) lanes[i] += widen(w[b].d) * widen(x[b].d) * q8_sum(w + b, x + b, 2 * i, 2);
    for (int width = 8; width; width /= 2) EACH(i, width) lanes[i] += lanes[i + width];
    return lanes[0];
}

DOT(lanes_left_to_right, q8_0, q8_0) {
    float lanes[8] = {0}, sum = 0;
    EACH(b, k / 32) EACH(i, 8) lanes[i] = fmaf(widen(w[b].d) * widen(x[b].d), q8_sum(w + b, x + b, 4 * i, 4), lanes[i]);
    EACH(i, 8) sum += lanes[i];
    return sum;
}

DOT(scales_first, q4_0, q8_0) {
    float sum = 0;
    EACH(b, k / 32) sum += widen(w[b].d) * widen(x[b].d) * q4_sum(w + b, x + b);
    return sum;
}

DOT(dequantizes_first, q5_0, q8_0) {
    float sum = 0;
    EACH(b, k / 32) EACH(j, 32) sum += (widen(w[b].d) * q5_0_level(w + b, j)) * (widen(x[b].d) * x[b].qs[j]);
    return sum;
}

DOT(mins_summed_apart, q4_1, q8_1) {
    float sum = 0, mins = 0;
    EACH(b, k / 32) {
        int whole = 0;
        EACH(j, 32) whole += nibble(w[b].qs, j) * x[b].qs[j];
        sum += widen(w[b].d) * widen(x[b].d) * whole, mins += widen(w[b].m) * widen(x[b].s);
    }
    return sum + mins;
}

DOT(activation_scale_last, q4_k, q8_k) {
    float sum = 0;
    EACH(b, k / 256) {
        int whole = 0;
        EACH(g, 8) whole += q4_k_group(w + b, x + b, g) * q4_k_scale(w + b, g);
        sum += (widen(w[b].d) * whole - widen(w[b].dmin) * q4_k_mins(w + b, x + b)) * x[b].d;
    }
    return sum;
}

DOT(subtotal_for_each_block, q4_k, q8_k) {
    float sum = 0;
    EACH(b, k / 256) {
        float subtotal = 0;
        EACH(g, 8) subtotal += widen(w[b].d) * q4_k_scale(w + b, g) * q4_k_group(w + b, x + b, g) -
                               widen(w[b].dmin) * q4_k_min(w + b, g) * (x[b].bsums[2 * g] + x[b].bsums[2 * g + 1]);
        sum += subtotal * x[b].d;
    }
    return sum;
}

DOT(group_by_group, q6_k, q8_k) {
    float sum = 0;
    EACH(b, k / 256) EACH(g, 16) {
        int whole = 0;
        EACH(j, 16) whole += q6_k_level(w + b, 16 * g + j) * x[b].qs[16 * g + j];
        sum += widen(w[b].d) * x[b].d * w[b].scales[g] * whole;
    }
    return sum;
}

/* The large terms cancel, which a bound that went by the weights' values would not allow for. */
DOT(zero_point_in_float, q4_0, q8_0) {
    float codes = 0, zero_points = 0;
    EACH(b, k / 32) {
        int whole = 0, activations = 0;
        EACH(j, 32) whole += nibble(w[b].qs, j) * x[b].qs[j], activations += x[b].qs[j];
        codes += widen(w[b].d) * widen(x[b].d) * whole, zero_points += widen(w[b].d) * widen(x[b].d) * activations;
    }
    return codes - 8 * zero_points;
}

DOT(divides_inside, q8_0, float) {
    float sum = 0;
    EACH(b, k / 32) {
        float d = largest_size(x + 32 * b, 32) / 127;
        q8_0 block = {narrow(d), {0}};
        EACH(j, 32) block.qs[j] = d ? (int8_t)roundf(x[32 * b + j] / d) : 0;
        sum += q8_term(w + b, &block);
    }
    return sum;
}

void starts_from_the_bias(const q8_0 *w, const q8_0 *x, const float *bias, float *out, int rows, int k) {
    EACH(r, rows) {
        out[r] = bias ? bias[r] : 0;
        EACH(b, k / 32) out[r] += q8_term(w + r * (k / 32) + b, x + b);
    }
}

void norm_in_float(const float *x, float *out, int k, float eps) {
    float squares = 0;
    EACH(j, k) squares += x[j] * x[j];
    EACH(j, k) out[j] = x[j] / sqrtf(squares / k + eps);
}
