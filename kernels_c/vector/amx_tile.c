/* A strip's integer dots on AMX. A tile cannot go deeper than one strip, since each has its own float scale.
 * Tiles 0 to 3 hold dots, 4 and 5 the two panels, 6 and 7 tokens. Tiles are not renamed as registers are, so
 * successive steps use different ones. */
#include "vector/strip_tile.h"

#if HAS_TILES
void begin_tiles(void) {
    static const struct {
        uint8_t palette, start_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config = {.palette = 1, .row_bytes = {64, 64, 64, 64, 64, 64, 32, 32}, .rows = {16, 16, 16, 16, 8, 8, 16, 16}};
    tile_configure(&config);
}

void end_tiles(void) { tile_release(); }

#define STEP(first, activations, left_dots, right_dots)                           \
    do {                                                                          \
        tile_load(activations, x[first].codes, sizeof(strip));                    \
        tile_zero(left_dots);                                                     \
        tile_zero(right_dots);                                                    \
        tile_dot(left_dots, activations, 4);                                      \
        tile_dot(right_dots, activations, 5);                                     \
        tile_store(left_dots, dots + (first) * TILE_PANELS, TILE_PANELS * sizeof(vi));      \
        tile_store(right_dots, dots + (first) * TILE_PANELS + 1, TILE_PANELS * sizeof(vi)); \
    } while (0)

void dot_on_tiles(const vi codes[TILE_PANELS * 8], const strip *x, size_t tokens, vi *dots) {
    tile_load(4, codes, sizeof(vi));
    tile_load(5, codes + 8, sizeof(vi));
    for (size_t t = 0; t < tokens; t += 2 * TILE_TOKENS) {
        STEP(t, 6, 0, 1);
        if (t + TILE_TOKENS < tokens) STEP(t + TILE_TOKENS, 7, 2, 3);
    }
}
#endif
