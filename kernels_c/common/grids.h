/* The grids of the IQ1, IQ2 and IQ3 types. An entry holds the levels of 8 elements in 2 bits each, or for IQ3 those
 * of 4 elements in 4 bits each, the first element lowest. */
#ifndef PARITY_GRIDS_H
#define PARITY_GRIDS_H

#include <stdint.h>

#include "common/exact.h"

enum {
    IQ1_ENTRIES = 2048,
    IQ2_XXS_ENTRIES = 256,
    IQ2_XS_ENTRIES = 512,
    IQ2_S_ENTRIES = 1024,
    IQ3_XXS_ENTRIES = 256,
    IQ3_S_ENTRIES = 512,
};

/* A spare entry lets a look-up read the last one as 32 bits. */
#define GRID(name) _Alignas(64) const uint16_t name##_GRID[name##_ENTRIES + 1]
extern GRID(IQ1);
extern GRID(IQ2_XXS);
extern GRID(IQ2_XS);
extern GRID(IQ2_S);
extern GRID(IQ3_XXS);
extern GRID(IQ3_S);

/* An element's value, by its level plus 8 if its sign bit is set. IQ1's are in eighths, and that bit is the sign of
 * the one eighth that is added to them. */
static const int8_t IQ1_VALUES[16] = {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7};
static const int8_t IQ2_VALUES[16] = {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43};
static const int8_t IQ3_XXS_VALUES[16] = {4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62};
static const int8_t IQ3_S_VALUES[16] = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};

#endif
