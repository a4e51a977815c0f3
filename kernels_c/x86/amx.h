/* AMX's tile instructions. In assembly because GCC 12's intrinsics do not tell the compiler what memory they
 * touch, so it drops or moves the stores that feed them. A tile's number must be a literal. */
#define tile_configure(config) __asm__ volatile("ldtilecfg (%0)" : : "r"(config) : "memory")
#define tile_release() __asm__ volatile("tilerelease")
#define tile_zero(tile) __asm__ volatile("tilezero %tmm" #tile)
#define tile_load(tile, base, stride) \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile : : "r"(base), "r"((size_t)(stride)) : "memory")
#define tile_store(tile, base, stride) \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" : : "r"(base), "r"((size_t)(stride)) : "memory")
#define tile_dot(sums, left, right) __asm__ volatile("tdpbssd %tmm" #right ", %tmm" #left ", %tmm" #sums)
