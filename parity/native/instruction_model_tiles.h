/* Part of instruction_model.c: AMX-TILE and AMX-INT8, palette 1. */

enum { TILES = 8, MAX_ROWS = 16, MAX_ROW_BYTES = 64 };

typedef struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} TileConfiguration;

/* Outside its configured shape a tile stays zero, since only ldtilecfg changes shapes and it clears all. */
static _Thread_local struct {
    TileConfiguration shape;
    Vector data[TILES][MAX_ROWS];
} tiles;

static const char BAD_CONFIGURATION[] = "invalid tile configuration";
static const char BAD_ENCODING[] = "invalid tile instruction";
static const char BAD_TILE[] = "tile is not configured, or its rows are not whole dwords";

static bool is_valid(const TileConfiguration *shape) {
    for (size_t i = 0; i < sizeof shape->reserved; i++)
        if (shape->reserved[i]) return false;
    for (int tile = 0; tile < 16; tile++) {
        int rows = shape->rows[tile], row_bytes = shape->row_bytes[tile];
        if (rows > (tile < TILES ? MAX_ROWS : 0) || row_bytes > MAX_ROW_BYTES) return false;
        if (!rows != !row_bytes) return false;
    }
    return shape->palette == 1;
}

static bool is_configured(int tile) { return tile < TILES && tiles.shape.rows[tile]; }
static bool holds_dwords(int tile) { return is_configured(tile) && tiles.shape.row_bytes[tile] % 4 == 0; }

static const char *ldtilecfg_or_tilerelease(const Instruction *in) {
    if (in->reg & 7 || (!in->in_memory && in->rm & 7)) return BAD_ENCODING;
    TileConfiguration shape = {0};
    if (in->in_memory) memcpy(&shape, (const void *)(in->base + in->index), sizeof shape);
    if (shape.palette && !is_valid(&shape)) return BAD_CONFIGURATION;
    memset(&tiles, 0, sizeof tiles);
    if (shape.palette) tiles.shape = shape;
    return NULL;
}

static const char *sttilecfg(const Instruction *in) {
    if (in->reg & 7 || !in->in_memory) return BAD_ENCODING;
    memcpy((void *)(in->base + in->index), &tiles.shape, sizeof tiles.shape);
    return NULL;
}

static const char *tilezero(const Instruction *in) {
    if (in->in_memory || in->rm & 7) return BAD_ENCODING;
    if (!is_configured(in->reg)) return BAD_TILE;
    memset(tiles.data[in->reg], 0, sizeof tiles.data[0]);
    tiles.shape.start_row = 0;
    return NULL;
}

/* The scaled index is the distance between rows. */
static const char *move_tile(const Instruction *in) {
    if (!in->has_sib) return BAD_ENCODING;
    if (!holds_dwords(in->reg)) return BAD_TILE;
    int rows = tiles.shape.rows[in->reg], row_bytes = tiles.shape.row_bytes[in->reg];
    if (tiles.shape.start_row >= rows) return "start row is past the tile's last row";
    for (int row = tiles.shape.start_row; row < rows; row++) {
        void *address = (void *)(in->base + row * in->index);
        if (in->operation->prefix == PF3) memcpy(address, &tiles.data[in->reg][row], row_bytes);
        else memcpy(&tiles.data[in->reg][row], address, row_bytes);
    }
    tiles.shape.start_row = 0;
    return NULL;
}

/* c += a b. Dword n in row k of b holds elements 4k to 4k+3 of column n. */
static const char *multiply_tiles(const Instruction *in) {
    int c = in->reg, a = in->rm, b = in->vvvv, prefix = in->operation->prefix;
    if (in->in_memory || c == a || c == b || a == b) return BAD_ENCODING;
    if (!holds_dwords(a) || !holds_dwords(b) || !holds_dwords(c)) return BAD_TILE;
    const TileConfiguration shape = tiles.shape;
    if (shape.rows[c] != shape.rows[a] || shape.row_bytes[c] != shape.row_bytes[b] ||
        shape.row_bytes[a] != 4 * shape.rows[b])
        return "tile shapes do not match";

    /* Signed bytes widened to 16 bits and then masked read as unsigned. Whole padded rows vectorise well. */
    int a_bits = prefix == PF2 || prefix == PF3 ? -1 : 0xff;
    int b_bits = prefix == PF2 || prefix == P66 ? -1 : 0xff;
    Vector(*data)[MAX_ROWS] = tiles.data;
    int16_t row[MAX_ROW_BYTES], columns[MAX_ROW_BYTES / 4][MAX_ROW_BYTES];
    for (int k = 0; k < MAX_ROWS; k++) {
        for (int i = 0; i < MAX_ROW_BYTES; i++) row[i] = data[b][k].s8[i] & b_bits;
        for (int n = 0; n < MAX_ROW_BYTES / 4; n++) memcpy(&columns[n][4 * k], &row[4 * n], 4 * sizeof *row);
    }
    for (int m = 0; m < shape.rows[c]; m++) {
        for (int i = 0; i < MAX_ROW_BYTES; i++) row[i] = data[a][m].s8[i] & a_bits;
        for (int n = 0; n < shape.row_bytes[c] / 4; n++) {
            int32_t sum = 0;
            for (int i = 0; i < MAX_ROW_BYTES; i++) sum += row[i] * columns[n][i];
            data[c][m].u32[n] += sum;
        }
    }
    tiles.shape.start_row = 0;
    return NULL;
}
