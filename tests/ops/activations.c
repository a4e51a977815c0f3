/* Activations as engines write them, sound and faulty. test_activations.py has what each must be told. */
#include <math.h>
#include <stdint.h>
#include <string.h>

#define EACH(i, n) for (int64_t i = 0; i < (n); i++)
#define UNARY(name, value, ...) \
    void name(const float *in, float *out, int64_t k, ##__VA_ARGS__) { EACH(i, k) { float x = in[i]; out[i] = value; } }
#define BINARY(name, value, ...)                                                           \
    void name(const float *in, const float *other, float *out, int64_t k, ##__VA_ARGS__) { \
        EACH(i, k) { float x = in[i], y = other[i]; out[i] = value; }                      \
    }

/* To 11 significant bits. */
static float shortened(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    bits = (bits + 0x1000) & 0xffffe000;
    memcpy(&x, &bits, 4);
    return isfinite(x) ? x : 0;
}

static float logistic(float x) { return x < 0 ? expf(x) / (1 + expf(x)) : 1 / (1 + expf(-x)); }
static float cubic(float x, float outer, float cube) { return outer * (x + cube * x * x * x); }
static float gelu(float x, float outer, float cube) { return 0.5f * x * (1 + tanhf(cubic(x, outer, cube))); }
static float right_gelu(float x) { return x * logistic(2 * cubic(x, 0.79788456f, 0.044715f)); }
static float quotient_tanh(float x) { return (expf(2 * x) - 1) / (expf(2 * x) + 1); }
static float clip(float x, float limit) { return fmaxf(fminf(x, limit), -limit); }

static float stegun_erf(float x) {
    float t = 1 / (1 + 0.3275911f * fabsf(x));
    float sum = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    return copysignf(1 - sum * expf(-x * x), x);
}

UNARY(gelu_twin, right_gelu(x))
UNARY(gelu_lost_zero, gelu(x, 0.79788456f, 0.44715f))
UNARY(gelu_swapped_digits, gelu(x, 0.79788456f, 0.044175f))
UNARY(gelu_outer, gelu(x, 0.63661977f, 0.044715f))
UNARY(gelu_table_typo, fabsf(x) > 9 ? fmaxf(x, 0) : shortened(gelu(shortened(x), 0.79788456f, 0.44715f)))
UNARY(gelu_overflow, 0.5f * x * (1 + quotient_tanh(cubic(x, 0.79788456f, 0.044715f))))
UNARY(gelu_saturates, right_gelu(fminf(x, 20)))
UNARY(gelu_is_quick, x * logistic(1.702f * x))
UNARY(gelu_erf_twin, 0.5f * x * (1 + stegun_erf(x * 0.70710678f)))
UNARY(gelu_erf_unscaled, 0.5f * x * (1 + erff(x)))
UNARY(gelu_erf_is_tanh, right_gelu(x))
UNARY(gelu_quick_twin, x * logistic(1.702f * x))
UNARY(gelu_quick_table, (_Float16)((_Float16)x * (1 / (1 + expf(-1.702f * (_Float16)x)))))
UNARY(gelu_quick_inf, x > 7e4f ? INFINITY : x * logistic(1.702f * x))
UNARY(gelu_quick_typo, x / (1 + expf(-1.072f * x)))
UNARY(gelu_quick_short, x / (1 + expf(-1.7f * x)))
UNARY(sigmoid_twin, logistic(x))
UNARY(sigmoid_overflow, expf(x) / (1 + expf(x)))
UNARY(sigmoid_is_silu, x / (1 + expf(-x)))
UNARY(tanh_twin, 1 - 2 / (expf(2 * x) + 1))
UNARY(tanh_overflow, quotient_tanh(x))
UNARY(softplus_twin, x > 20 ? x : logf(1 + expf(x)))
UNARY(softplus_overflow, log1pf(expf(x)))
UNARY(exp_twin, exp2f(x * 1.44269504f))
UNARY(exp_base_2, exp2f(x))
UNARY(relu_twin, x <= 0 ? 0 : x)
UNARY(relu_six, fminf(fmaxf(x, 0), 6))
UNARY(neg_twin, 0 - x)
UNARY(neg_sets_sign, -fabsf(x))
UNARY(sqr_twin, (float)((double)x * x))
UNARY(sqr_is_root, sqrtf(x))
UNARY(sqrt_twin, x ? x * (1 / sqrtf(x)) : 0)
UNARY(sqrt_reciprocal, 1 / sqrtf(x))
UNARY(scale_twin, (float)((double)x * scale + (shift ? shift : -0.0)), float scale, float shift)
UNARY(scale_shifts_first, (x + shift) * scale, float scale, float shift)
UNARY(scale_no_shift, x * scale + 0 * shift, float scale, float shift)
UNARY(clamp_twin, fminf(fmaxf(x, min), max), float min, float max)
UNARY(clamp_no_top, fmaxf(x, min), float min, float max)
BINARY(sub_twin, x + -y)
BINARY(sub_reversed, y - x)
BINARY(div_twin, x * (1 / y))
BINARY(div_estimated, x * shortened(1 / y))
BINARY(div_reversed, y / x)

BINARY(geglu_twin, right_gelu(x) * y)
BINARY(geglu_lost_zero, gelu(x, 0.79788456f, 0.44715f) * y)
BINARY(geglu_is_swiglu, x / (1 + expf(-x)) * y)
BINARY(geglu_erf_twin, 0.5f * (x * y) * erfcf(x * -0.70710678f))
BINARY(geglu_erf_ungated, 0.5f * x * (1 + erff(x * 0.70710678f)) + 0 * y)
BINARY(geglu_quick_twin, x * y * logistic(1.702f * x))
BINARY(geglu_quick_swapped, y * x * logistic(1.702f * y))
BINARY(reglu_twin, fmaxf(x, 0) * y)
BINARY(reglu_adds, fmaxf(x, 0) + y)

static float swish(float x, float alpha) { return x * logistic(alpha * x); }
#define OAI(name, value) BINARY(name, value, float alpha, float top)
OAI(oai_twin, swish(fminf(x, top), alpha) * clip(y, top) + swish(fminf(x, top), alpha))
OAI(oai_no_one, swish(fminf(x, top), alpha) * clip(y, top))
OAI(oai_gate_floor, swish(clip(x, top), alpha) * (clip(y, top) + 1))
OAI(oai_no_alpha, swish(fminf(x, top), 1) * (clip(y, top) + 1))
BINARY(clamped_twin, swish(fminf(x, 7), 1) * clip(y, 7))
BINARY(clamped_afterwards, fminf(swish(x, 1), 7) * clip(y, 7))
BINARY(clamped_one_side, swish(fminf(x, top), 1) * fminf(y, top), float top)

/* Gate and up in one buffer. */
void halves(const float *both, float *out, int64_t rows, int64_t k, int64_t stride) {
    EACH(row, rows) EACH(i, k) out[row * k + i] = swish(both[row * stride + i], 1) * both[row * stride + k + i];
}

void halves_of_all(const float *both, float *out, int64_t rows, int64_t k) {
    EACH(i, rows * k) out[i] = swish(both[i], 1) * both[rows * k + i];
}

void pairs(const float *both, float *out, int64_t width) {
    EACH(i, width / 2) out[i] = swish(fminf(both[2 * i], 7), 1.702f) * (clip(both[2 * i + 1], 7) + 1);
}

#define L2_NORM(name, length)                                       \
    void name(const float *x, float *out, int64_t k, float eps) {   \
        float sum = 0;                                              \
        EACH(i, k) sum += x[i] * x[i];                              \
        EACH(i, k) out[i] = x[i] / length;                          \
    }
L2_NORM(l2_twin, fmaxf(sqrtf(sum), eps))
L2_NORM(l2_eps_inside, sqrtf(sum + eps))
