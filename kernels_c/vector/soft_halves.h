/* Half-precision conversions for an ISA with no instruction for them: common/numbers.h, lane by lane. */
#ifndef PARITY_SOFT_HALVES_H
#define PARITY_SOFT_HALVES_H

static inline vf load_halves(const void *p) {
    vi half = load_u16s(p), magnitude = half & 0x7fff;
    vi normal = (magnitude << 13) + ((127 - 15) << 23);
    normal |= ((magnitude >= 0x7c00) & 0x7f800000) | ((magnitude > 0x7c00) & 0x00400000);
    vi subnormal = (vi)(to_floats(magnitude) * 0x1p-24f);
    return (vf)(shift_left(half & 0x8000, 16) | choose(magnitude < 0x0400, subnormal, normal));
}

static inline void store_halves(void *p, vf values) {
    vi magnitude = (vi)values & 0x7fffffff;
    vi half = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    vi subnormal = (vi)((vf)magnitude + 0.5f) - (int32_t)bits_of(0.5f);
    half = choose(magnitude < (int32_t)bits_of(0x1p-14f), subnormal, half);
    half = choose(magnitude >= (int32_t)bits_of(65520.0f), splat(0x7c00), half);
    half |= (magnitude > 0x7f800000) & 0x0200;
    store_u16s(p, half | (shift_right((vi)values, 16) & 0x8000));
}

INLINE float half_at(const void *p) { return load_half(p); }

#endif
