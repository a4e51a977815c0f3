/* Counts the arguments on which x64_libm.h and x64_sines.h are unlike the host's libm. It takes every STEP-th float. */
#include <stdio.h>
#include <stdlib.h>

#include "decoder/x64_libm.h"
#include "decoder/x64_sines.h"

static int differ(float a, float b) { return bits_of(a) != bits_of(b) && !(isnan(a) && isnan(b)); }

int main(int count, char **arguments) {
    long step = count > 1 ? atol(arguments[1]) : 1, tried = 0, of_tanh = 0, of_erf = 0, of_log1p = 0, of_sines = 0;
    for (long bits = 0; bits < 1L << 32; bits += step, tried++) {
        float x = float_of((uint32_t)bits);
        of_tanh += differ(unfused_tanhf(x), tanhf(x));
        of_erf += differ(unfused_erff(x), erff(x));
        of_sines += differ(glibc_sinf(x), sinf(x)) + differ(glibc_cosf(x), cosf(x));
        if (!signbit(x) && !(x > 5e8f)) of_log1p += differ(unfused_log1pf(x), log1pf(x));
    }
    printf("%ld %ld %ld %ld %ld\n", tried, of_tanh, of_erf, of_log1p, of_sines);
}
