/* The scalar dequantizers. */
#include "parity_kernels.h"
#include "ref/decode_grids.h"

/* In one pass, with no decoded copy: this is the baseline that the vector code is timed against. */
void dequant_q4_0_ref(const void *src, float *dst, int64_t n) {
    for (const block_q4_0 *b = src; n >= 32; n -= 32, dst += 32, b++) {
        float d = load_half(b->d);
        for (int j = 0; j < 16; j++) {
            int pair = b->low[j];
            dst[j] = d * (float)((pair & 15) - 8);
            dst[j + 16] = d * (float)((pair >> 4) - 8);
        }
    }
}

INLINE float scaled(const decoded_block *w, int e) { return w->d * (float)w->values[e]; }
INLINE float scaled_plus_offset(const decoded_block *w, int e) { return scaled(w, e) + w->offset; }
INLINE float sub_scaled(const decoded_block *w, int e) {
    return (w->d * (float)w->scales[e / 16]) * (float)w->values[e];
}
INLINE float sub_scaled_less_min(const decoded_block *w, int e) {
    return sub_scaled(w, e) - w->offset * (float)w->mins[e / 16];
}
INLINE float in_eighths(const decoded_block *w, int e) { return sub_scaled(w, e) * 0.125f; }
INLINE float in_quarters(const decoded_block *w, int e) { return sub_scaled(w, e) * 0.25f; }
INLINE float float_scaled(const decoded_block *w, int e) { return w->float_scales[e / 16] * (float)w->values[e]; }

#define DEFINE_DEQUANT(W, ELEMENTS, element)                                                 \
    void dequant_##W##_ref(const void *src, float *dst, int64_t n) {                         \
        for (const block_##W *b = src; n >= ELEMENTS; n -= ELEMENTS, dst += ELEMENTS, b++) { \
            decoded_block w;                                                                 \
            decode_##W(b, &w);                                                               \
            for (int e = 0; e < ELEMENTS; e++) dst[e] = element(&w, e);                      \
        }                                                                                    \
    }
DEFINE_DEQUANT(q4_1, 32, scaled_plus_offset)
DEFINE_DEQUANT(q5_0, 32, scaled)
DEFINE_DEQUANT(q5_1, 32, scaled_plus_offset)
DEFINE_DEQUANT(q8_0, 32, scaled)
DEFINE_DEQUANT(iq4_nl, 32, scaled)
DEFINE_DEQUANT(mxfp4, 32, scaled)
DEFINE_DEQUANT(q2_k, 256, sub_scaled_less_min)
DEFINE_DEQUANT(q3_k, 256, sub_scaled)
DEFINE_DEQUANT(q4_k, 256, sub_scaled_less_min)
DEFINE_DEQUANT(q5_k, 256, sub_scaled_less_min)
DEFINE_DEQUANT(q6_k, 256, sub_scaled)
DEFINE_DEQUANT(iq4_xs, 256, sub_scaled)
DEFINE_DEQUANT(nvfp4, 64, float_scaled)
DEFINE_DEQUANT(q1_0, 128, scaled)
DEFINE_DEQUANT(q2_0, 64, scaled)
DEFINE_DEQUANT(tq1_0, 256, scaled)
DEFINE_DEQUANT(tq2_0, 256, scaled)
DEFINE_DEQUANT(iq1_s, 256, in_eighths)
DEFINE_DEQUANT(iq1_m, 256, in_eighths)
DEFINE_DEQUANT(iq2_xxs, 256, in_eighths)
DEFINE_DEQUANT(iq2_xs, 256, in_eighths)
DEFINE_DEQUANT(iq2_s, 256, in_eighths)
DEFINE_DEQUANT(iq3_xxs, 256, in_quarters)
DEFINE_DEQUANT(iq3_s, 256, sub_scaled)

void dequant_f16_ref(const void *src, float *dst, int64_t n) {
    for (int64_t e = 0; e < n; e++) dst[e] = load_half((const uint8_t *)src + 2 * e);
}

void dequant_bf16_ref(const void *src, float *dst, int64_t n) {
    for (int64_t e = 0; e < n; e++) dst[e] = float_of((uint32_t)load_u16((const uint8_t *)src + 2 * e) << 16);
}

void dequant_f8_e4m3_ref(const void *src, float *dst, int64_t n) {
    for (int64_t e = 0; e < n; e++) dst[e] = f8_to_float(((const uint8_t *)src)[e]);
}
