/* What one core can do at best, for each ISA: byte dots on registers, reading memory and filling it.
 *
 * dot_X(turns) returns the multiply-adds that it did. Where there is no dot instruction, it runs the least that
 * can stand for one: a multiply of byte pairs and a 16-bit add, never widened. Sizes are multiples of 256. */
#include <stdint.h>

#define DEFINE_LIMITS(name, BYTES, TARGET, REGISTER, DOT, PRODUCTS)                                   \
    typedef int32_t name##_vector __attribute__((vector_size(BYTES)));                                \
    TARGET int64_t dot_##name(int64_t turns) {                                                        \
        name##_vector sums[12] = {0}, a = sums[0] + 0x01020304, b = a + 1, spare;                     \
        for (int64_t turn = 0; turn < turns; turn++) {                                                \
            _Pragma("GCC unroll 12") for (int i = 0; i < 12; i++)                                     \
                __asm__ volatile(DOT : "+" REGISTER(sums[i]), "=&" REGISTER(spare)                    \
                                 : REGISTER(a), REGISTER(b));                                         \
        }                                                                                             \
        return turns * 12 * PRODUCTS;                                                                 \
    }                                                                                                 \
    TARGET void read_##name(const volatile name##_vector *from, int64_t bytes) {                      \
        for (int64_t i = 0; i < bytes / BYTES; i += 64 / BYTES) {                                     \
            __builtin_prefetch((const void *)((uintptr_t)(from + i) + 4096));                         \
            _Pragma("GCC unroll 4") for (int j = 0; j < 64 / BYTES; j++)                              \
                __asm__ volatile("" : : REGISTER(from[i + j]));                                       \
        }                                                                                             \
    }                                                                                                 \
    TARGET void fill_##name(volatile name##_vector *to, int64_t bytes) {                              \
        for (int64_t i = 0; i < bytes / BYTES; i += 64 / BYTES) {                                     \
            __builtin_prefetch((const void *)((uintptr_t)(to + i) + 4096));                           \
            _Pragma("GCC unroll 4") for (int j = 0; j < 64 / BYTES; j++)                              \
                to[i + j] = (name##_vector){0} + 1;                                                   \
        }                                                                                             \
    }

#if defined(__x86_64__)
#define FOR(features) __attribute__((target(features)))
#define PAIRS "vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
DEFINE_LIMITS(avx, 16, FOR("avx"), "x", PAIRS, 16)
DEFINE_LIMITS(avx2, 32, FOR("avx2"), "x", PAIRS, 32)
#if __has_include(<avxvnniintrin.h>)
DEFINE_LIMITS(avxvnni, 32, FOR("avx2,avxvnni"), "x", "%{vex%} vpdpbusd %3, %2, %0", 32)
#endif
DEFINE_LIMITS(avx512, 64, FOR("avx512bw"), "v", PAIRS, 64)
DEFINE_LIMITS(avx512vnni, 64, FOR("avx512bw,avx512vnni"), "v", "vpdpbusd %3, %2, %0", 64)
#elif defined(__aarch64__)
DEFINE_LIMITS(neon, 16, , "w", "smlal %0.8h, %2.8b, %3.8b", 8)
#ifdef __clang__
#define FOR_DOTPROD __attribute__((target("dotprod")))
#else
#define FOR_DOTPROD __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
DEFINE_LIMITS(neon_dotprod, 16, FOR_DOTPROD, "w", "sdot %0.4s, %2.16b, %3.16b", 16)
#endif
