/* A C model of AMX's tile instructions. It reads the real configuration bytes, and traps where the hardware
 * would: on a tile that is not configured, and on shapes that do not fit. */
#include "simd.h"

#if HAS_TILES
/* The registers: one set for each thread, as in the CPU. */
static _Thread_local uint8_t configuration[64];
static _Thread_local uint8_t tiles[8][16][64];

static void require(bool condition) {
    if (!condition) __builtin_trap();
}

static int row_bytes(int tile) { return load_u16(configuration + 16 + 2 * tile); }

static int rows(int tile) {
    int count = configuration[48 + tile];
    require(configuration[0] == 1 && count >= 1 && count <= 16 && row_bytes(tile) >= 4 && row_bytes(tile) <= 64);
    return count;
}

void tile_configure(const void *config) {
    memcpy(configuration, config, sizeof configuration);
    memset(tiles, 0, sizeof tiles);
}

void tile_release(void) { memset(configuration, 0, sizeof configuration); }

void tile_zero(int tile) { memset(tiles[tile], 0, rows(tile) * sizeof tiles[tile][0]); }

void tile_load(int tile, const void *base, size_t stride) {
    for (int r = 0, count = rows(tile); r < count; r++)
        memcpy(tiles[tile][r], (const char *)base + r * stride, row_bytes(tile));
}

void tile_store(int tile, void *base, size_t stride) {
    for (int r = 0, count = rows(tile); r < count; r++)
        memcpy((char *)base + r * stride, tiles[tile][r], row_bytes(tile));
}

/* tdpbssd: sums[r][c] += left[r][word] . right[word][c], over words of four signed bytes. */
void tile_dot(int sums, int left, int right) {
    int count = rows(sums), words = rows(right);
    require(sums != left && sums != right && left != right);
    require(rows(left) == count && row_bytes(left) == 4 * words && row_bytes(right) == row_bytes(sums));
    for (int r = 0; r < count; r++) {
        vi sum = load_vi(tiles[sums][r]);
        for (int word = 0; word < words; word++)
            sum += dot_of_bytes(load_vi(tiles[right][word]), true, splat_word((int8_t *)tiles[left][r], word));
        store_vi(tiles[sums][r], sum);
    }
}
#endif
