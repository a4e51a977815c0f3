/* What this CPU and its kernel support, under the names that `features` has in targets.toml. It asks the CPU and not
 * /proc/cpuinfo, which a sandbox may lack, and which under an emulator describes the host. */
#ifndef PARITY_DISPATCH_CPU_H
#define PARITY_DISPATCH_CPU_H

#include <stdbool.h>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef struct {
    bool avx, f16c, avx2, avx_vnni, avx512f, avx512dq, avx512bw, avx512vl, avx512vbmi, avx512_vnni, amx_tile, amx_int8;
} cpu_features;

typedef struct { unsigned eax, ebx, ecx, edx; } cpuid_leaf;

static cpuid_leaf read_leaf(unsigned leaf, unsigned subleaf) {
    cpuid_leaf it = {0};
    __get_cpuid_count(leaf, subleaf, &it.eax, &it.ebx, &it.ecx, &it.edx);
    return it;
}

static cpu_features read_cpu(void) {
    cpuid_leaf basic = read_leaf(1, 0), extended = read_leaf(7, 0), newer = read_leaf(7, 1);
    unsigned saved = 0; /* XCR0: the registers that the kernel saves. No others may be used */
    if (basic.ecx >> 27 & 1) __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
    bool ymm = (saved & 0x6) == 0x6, zmm = (saved & 0xe6) == 0xe6, tiles = (saved & 0x60000) == 0x60000;
    return (cpu_features){
        .avx = ymm && basic.ecx >> 28 & 1,
        .f16c = ymm && basic.ecx >> 29 & 1,
        .avx2 = ymm && extended.ebx >> 5 & 1,
        .avx_vnni = ymm && newer.eax >> 4 & 1,
        .avx512f = zmm && extended.ebx >> 16 & 1,
        .avx512dq = zmm && extended.ebx >> 17 & 1,
        .avx512bw = zmm && extended.ebx >> 30 & 1,
        .avx512vl = zmm && extended.ebx >> 31 & 1,
        .avx512vbmi = zmm && extended.ecx >> 1 & 1,
        .avx512_vnni = zmm && extended.ecx >> 11 & 1,
        .amx_tile = tiles && extended.edx >> 24 & 1,
        .amx_int8 = tiles && extended.edx >> 25 & 1,
    };
}

static bool tiles_granted(void) {
    const long request_permission = 0x1023, tile_data = 18; /* ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA */
    return syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
}

#else
static bool tiles_granted(void) { return false; }

#if defined(__aarch64__)
#include <sys/auxv.h>

typedef struct { bool asimd, asimddp, i8mm; } cpu_features;

static cpu_features read_cpu(void) {
    unsigned long first = getauxval(AT_HWCAP), second = getauxval(AT_HWCAP2);
    return (cpu_features){.asimd = first >> 1 & 1, .asimddp = first >> 20 & 1, .i8mm = second >> 13 & 1};
}

#else
typedef struct { bool none; } cpu_features;

static cpu_features read_cpu(void) { return (cpu_features){0}; }
#endif
#endif

#endif
