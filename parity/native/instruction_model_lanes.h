/* Part of instruction_model.c: one lane of each vector instruction's result. The caller drops any higher bits. */

static int64_t dot_of_bytes(const Operands *v, int lane) {
    int64_t sum = (int32_t)v->old.u32[lane];
    for (int i = 4 * lane; i < 4 * lane + 4; i++) sum += v->first.u8[i] * v->second.s8[i];
    return sum;
}

static int64_t dot_of_words(const Operands *v, int lane) {
    int64_t sum = (int32_t)v->old.u32[lane];
    for (int i = 2 * lane; i < 2 * lane + 2; i++) sum += v->first.s16[i] * v->second.s16[i];
    return sum;
}

static int64_t saturated(int64_t sum) {
    if (sum > INT32_MAX) return INT32_MAX;
    return sum < INT32_MIN ? INT32_MIN : sum;
}

static uint64_t vpdpbusd(const Operands *v, int lane) { return dot_of_bytes(v, lane); }
static uint64_t vpdpbusds(const Operands *v, int lane) { return saturated(dot_of_bytes(v, lane)); }
static uint64_t vpdpwssd(const Operands *v, int lane) { return dot_of_words(v, lane); }
static uint64_t vpdpwssds(const Operands *v, int lane) { return saturated(dot_of_words(v, lane)); }

static uint32_t look_up(const Vector *low, const Vector *high, int bytes, int index) {
    return (index & bytes ? high : low)->u8[index & (bytes - 1)];
}

static uint64_t vpermb(const Operands *v, int lane) {
    return look_up(&v->second, &v->second, v->bytes, v->first.u8[lane]);
}

static uint64_t vpermi2b(const Operands *v, int lane) {
    return look_up(&v->first, &v->second, v->bytes, v->old.u8[lane]);
}

static uint64_t vpermt2b(const Operands *v, int lane) {
    return look_up(&v->old, &v->second, v->bytes, v->first.u8[lane]);
}

static uint64_t vpmultishiftqb(const Operands *v, int lane) {
    uint64_t bits = v->second.u64[lane / 8];
    int shift = v->first.u8[lane] & 63;
    return (uint8_t)(bits >> shift | bits << (-shift & 63));
}

/* Two fused steps, the upper pair first. This operand order also gives the SDM's priority among NaNs. */
static uint64_t vdpbf16ps(const Operands *v, int lane) {
    static const uint32_t NEAREST_DAZ_FTZ = 0x9fc0; /* the program's own MXCSR returns with the frame */
    uint32_t sum = v->old.u32[lane], a = v->first.u32[lane], b = v->second.u32[lane];
    __asm__("ldmxcsr %5; vfmadd231ss %2, %1, %0; vfmadd231ss %4, %3, %0"
            : "+&x"(sum)
            : "x"(a & 0xffff0000), "x"(b & 0xffff0000), "x"(a << 16), "x"(b << 16), "m"(NEAREST_DAZ_FTZ));
    return sum;
}

static uint32_t round_to_bf16(uint32_t bits) {
    uint32_t magnitude = bits & 0x7fffffff, upper = bits >> 16;
    if (magnitude < 0x00800000) return upper & 0x8000; /* a subnormal counts as zero */
    if (magnitude > 0x7f800000) return upper | 0x40;   /* a NaN turns quiet */
    return (bits + 0x7fff + (upper & 1)) >> 16;
}

static uint64_t vcvtneps2bf16(const Operands *v, int lane) { return round_to_bf16(v->second.u32[lane]); }

static uint64_t vcvtne2ps2bf16(const Operands *v, int lane) {
    int floats = v->bytes / 4;
    return round_to_bf16(lane < floats ? v->second.u32[lane] : v->first.u32[lane - floats]);
}

/* In GF(2^8), modulo x^8 + x^4 + x^3 + x + 1. */
static uint8_t field_product(unsigned a, unsigned b) {
    unsigned product = 0;
    for (; b; b >>= 1) {
        if (b & 1) product ^= a;
        a = a << 1 ^ (a & 0x80 ? 0x11b : 0);
    }
    return (uint8_t)product;
}

static uint8_t field_inverses[256]; /* 0 stands for its own */

/* The powers of 3 are all the other elements, and 0xf6 is its inverse. */
static void tabulate_field_inverses(void) {
    for (uint8_t power = 1, inverse = 1; !field_inverses[power]; power = field_product(power, 3)) {
        field_inverses[power] = inverse;
        inverse = field_product(inverse, 0xf6);
    }
}

/* The last byte of the lane's qword is the matrix row for bit 0. */
static uint64_t affine(const Operands *v, int lane, uint8_t byte) {
    int result = v->immediate;
    for (int bit = 0; bit < 8; bit++) result ^= __builtin_parity(v->second.u8[(lane | 7) - bit] & byte) << bit;
    return result;
}

static uint64_t gf2p8mulb(const Operands *v, int lane) { return field_product(v->first.u8[lane], v->second.u8[lane]); }
static uint64_t gf2p8affineqb(const Operands *v, int lane) { return affine(v, lane, v->first.u8[lane]); }

static uint64_t gf2p8affineinvqb(const Operands *v, int lane) {
    return affine(v, lane, field_inverses[v->first.u8[lane]]);
}

static const uint64_t LOW_52_BITS = (UINT64_C(1) << 52) - 1;

static __uint128_t product_of_52_bits(const Operands *v, int lane) {
    return (__uint128_t)(v->first.u64[lane] & LOW_52_BITS) * (v->second.u64[lane] & LOW_52_BITS);
}

static uint64_t vpmadd52luq(const Operands *v, int lane) {
    return v->old.u64[lane] + (uint64_t)(product_of_52_bits(v, lane) & LOW_52_BITS);
}

static uint64_t vpmadd52huq(const Operands *v, int lane) {
    return v->old.u64[lane] + (uint64_t)(product_of_52_bits(v, lane) >> 52);
}

static uint64_t element(const Operands *v, const Vector *source, int lane) {
    uint64_t value = 0;
    memcpy(&value, source->u8 + lane * v->lane_bytes, v->lane_bytes);
    return value;
}

static uint64_t vpopcnt(const Operands *v, int lane) { return __builtin_popcountll(element(v, &v->second, lane)); }

/* Shifts two lanes as one number. A left shift keeps the upper half, and a right shift the lower. */
static uint64_t shift_pair(const Operands *v, int lane, const Vector *high, const Vector *low, int count, bool left) {
    int bits = 8 * v->lane_bytes;
    __uint128_t pair = (__uint128_t)element(v, high, lane) << bits | element(v, low, lane);
    count &= bits - 1;
    return (uint64_t)(pair >> (left ? bits - count : count));
}

static uint64_t vpshld(const Operands *v, int lane) {
    return shift_pair(v, lane, &v->first, &v->second, v->immediate, true);
}

static uint64_t vpshrd(const Operands *v, int lane) {
    return shift_pair(v, lane, &v->second, &v->first, v->immediate, false);
}

static uint64_t vpshldv(const Operands *v, int lane) {
    return shift_pair(v, lane, &v->old, &v->first, (uint8_t)element(v, &v->second, lane), true);
}

static uint64_t vpshrdv(const Operands *v, int lane) {
    return shift_pair(v, lane, &v->first, &v->old, (uint8_t)element(v, &v->second, lane), false);
}
