/* Prints each type, and whether unpacking gives back the rows that were packed. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/blocks.h"
#include "parity_kernels.h"

enum { ROWS = 83, BLOCKS = 3, FIRST = 13, END = 70 };

#define ROUND_TRIP(W, X, ELEMENTS)                                                   \
    {                                                                                \
        enum { K = BLOCKS * ELEMENTS, ROW = BLOCKS * sizeof(block_##W) };            \
        static unsigned char rows[ROWS * ROW], all[ROWS * ROW], some[ROWS * ROW];    \
        for (size_t i = 0; i < sizeof rows; i++) rows[i] = rand() >> 8;              \
        void *packed = malloc(packed_size_##W(ROWS, K));                             \
        pack_##W(rows, packed, ROWS, K);                                             \
        unpack_##W(packed, all, K, 0, ROWS);                                         \
        unpack_##W(packed, some, K, FIRST, END);                                     \
        int differs = memcmp(all, rows, sizeof rows) || some[(END - FIRST) * ROW] || \
                      memcmp(some, rows + FIRST * ROW, (END - FIRST) * ROW);         \
        printf(#W " %s\n", differs ? "differs" : "same");                            \
        free(packed);                                                                \
    }

int main(void) { FOR_EACH_WEIGHT_TYPE(ROUND_TRIP) }
