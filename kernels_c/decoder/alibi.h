#ifndef PARITY_DECODER_ALIBI_H
#define PARITY_DECODER_ALIBI_H

#include <math.h>

#include "common/exact.h"

/* What a head's mask is multiplied by. The heads past the largest power of two take the slopes halfway between. */
static inline float alibi_slope(float max_bias, int head, int heads) {
    if (!(max_bias > 0)) return 1;
    int whole = 1;
    while (whole <= heads / 2) whole *= 2;
    if (head < whole) return powf(powf(2, -max_bias / whole), head + 1);
    return powf(powf(2, -(max_bias / 2) / whole), 2 * (head - whole) + 1);
}

#endif
