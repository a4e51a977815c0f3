/* The tile instructions of x86/amx.h, as functions. */
void tile_configure(const void *config);
void tile_release(void);
void tile_zero(int tile);
void tile_load(int tile, const void *base, size_t stride);
void tile_store(int tile, void *base, size_t stride);
void tile_dot(int sums, int left, int right);
