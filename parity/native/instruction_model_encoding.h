/* Part of instruction_model.c: an instruction's bytes up to its opcode, in the encodings that extensions use. */

enum { MAP_0F = 1, MAP_0F38 = 2, MAP_0F3A = 3, MAP_APX = 4, LAST_MAP = 7, MOST_PREFIXES = 11 };

typedef struct {
    int kind; /* SSE, VEX or EVEX */
    int map, opcode, prefix;
    int r, x, b; /* the high bits of ModRM.reg, the index, and the base or ModRM.rm */
    int vvvv, mask, vector_bytes;
    bool wide, zeroing, broadcast, changes_addressing;
    const uint8_t *modrm;
} Encoding;

/* VEX and EVEX begin alike, and store every register bit inverted. */
static void read_vector_prefix(int first, int second, Encoding *encoding) {
    encoding->r = ~first >> 4 & 8;
    encoding->x = ~first >> 3 & 8;
    encoding->b = ~first >> 2 & 8;
    encoding->wide = second >> 7;
    encoding->vvvv = ~second >> 3 & 15;
    encoding->prefix = second & 3;
}

static bool read_vex(const uint8_t *code, Encoding *encoding) {
    bool is_short = code[0] == 0xc5; /* it implies the map, W, X and B */
    int first = is_short ? (code[1] & 0x80) | 0x60 | MAP_0F : code[1], second = is_short ? code[1] & 0x7f : code[2];
    read_vector_prefix(first, second, encoding);
    encoding->kind = VEX;
    encoding->map = first & 31;
    encoding->vector_bytes = second & 4 ? 32 : 16;
    encoding->modrm = code + (is_short ? 3 : 4);
    return encoding->map && encoding->map <= LAST_MAP;
}

static bool read_evex(const uint8_t *code, Encoding *encoding) {
    read_vector_prefix(code[1], code[2], encoding);
    encoding->kind = EVEX;
    encoding->map = code[1] & 7;
    encoding->r |= ~code[1] & 16;
    encoding->vvvv |= (~code[3] & 8) << 1;
    encoding->mask = code[3] & 7;
    encoding->broadcast = code[3] & 16;
    encoding->vector_bytes = 16 << (code[3] >> 5 & 3);
    encoding->zeroing = code[3] >> 7;
    encoding->modrm = code + 5;
    if (encoding->map == MAP_APX) return true; /* which gives these fields other meanings */
    bool fixed_bits_hold = !(code[1] & 8) && code[2] & 4;
    bool length_is_rounding = encoding->broadcast && *encoding->modrm >= 0xc0;
    return encoding->map && fixed_bits_hold && (encoding->mask || !encoding->zeroing) &&
           (encoding->vector_bytes <= 64 || length_is_rounding);
}

static bool read_sse(const uint8_t *code, Encoding *encoding) {
    int rex = code[0] >> 4 == 4 ? *code++ : 0;
    if (code[0] != 0x0f || (code[1] != 0x38 && code[1] != 0x3a)) return false;
    encoding->kind = SSE;
    encoding->map = code[1] == 0x38 ? MAP_0F38 : MAP_0F3A;
    encoding->r = rex << 1 & 8;
    encoding->x = rex << 2 & 8;
    encoding->b = rex << 3 & 8;
    encoding->vector_bytes = 16;
    encoding->modrm = code + 3;
    return true;
}

static bool read_legacy_prefix(int byte, Encoding *encoding) {
    if (byte == 0xf2 || byte == 0xf3) encoding->prefix = byte == 0xf2 ? PF2 : PF3;
    else if (byte == 0x66) encoding->prefix = encoding->prefix ? encoding->prefix : P66;
    else if (byte == 0x64 || byte == 0x65 || byte == 0x67) encoding->changes_addressing = true; /* fs, gs, 32 bits */
    else return byte == 0x26 || byte == 0x2e || byte == 0x36 || byte == 0x3e; /* idle segments, used as padding */
    return true;
}

/* False for a malformed instruction, and for one in any other encoding, such as ud2. */
static bool read_encoding(const uint8_t *code, Encoding *encoding) {
    *encoding = (Encoding){0};
    for (int count = 0; count < MOST_PREFIXES && read_legacy_prefix(*code, encoding); count++) code++;
    bool well_formed;
    if (*code == 0x62) well_formed = !encoding->prefix && read_evex(code, encoding);
    else if (*code == 0xc4 || *code == 0xc5) well_formed = !encoding->prefix && read_vex(code, encoding);
    else well_formed = read_sse(code, encoding);
    if (well_formed) encoding->opcode = encoding->modrm[-1];
    return well_formed;
}

/* Every host has the gathers, so it refuses one only for its operands, such as one register named twice. */
static bool is_gather(const Encoding *encoding) {
    return encoding->map == MAP_0F38 && encoding->opcode >= 0x90 && encoding->opcode <= 0x93;
}
