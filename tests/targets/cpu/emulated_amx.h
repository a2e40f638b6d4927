// The real AMX header, with its instructions written out as Intel documents them. Like the unit, it
// faults when it has not been configured.
#include "emulated_dots.h"

static _Thread_local struct {
  uint8_t config[64];
  uint8_t tiles[8][16][64];
} unit __attribute__((unused));

INLINE size_t tile_rows(int tile) {
  if (unit.config[0] != 1 || !unit.config[48 + tile]) __builtin_trap();
  return unit.config[48 + tile];
}

INLINE size_t tile_bytes(int tile) { return LOAD(uint16_t, unit.config + 16 + 2 * tile); }

INLINE void emulated_load(int tile, const void *from, size_t stride) {
  for (size_t r = 0; r < tile_rows(tile); r++)
    memcpy(unit.tiles[tile][r], (const uint8_t *)from + r * stride, tile_bytes(tile));
}

INLINE void emulated_store(int tile, void *to, size_t stride) {
  for (size_t r = 0; r < tile_rows(tile); r++)
    memcpy((uint8_t *)to + r * stride, unit.tiles[tile][r], tile_bytes(tile));
}

// The bytes of `a` are signed, and those of `b` unsigned.
INLINE void emulated_product(int sums, int a, int b) {
  if (tile_rows(a) != tile_rows(sums) || tile_bytes(a) != 4 * tile_rows(b)) __builtin_trap();
  for (size_t m = 0; m < tile_rows(sums); m++) {
    Ints sum = LOAD(Ints, unit.tiles[sums][m]);
    for (size_t k = 0; k < tile_rows(b); k++)
      sum = emulated_bytes(sum, LOAD(Ints, unit.tiles[b][k]),
                           LOAD(int32_t, unit.tiles[a][m] + 4 * k));
    memcpy(unit.tiles[sums][m], &sum, tile_bytes(sums));
  }
}

#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbsud
#define _tile_loadconfig(from) memcpy(unit.config, from, sizeof unit.config)
#define _tile_release() memset(&unit, 0, sizeof unit)
#define _tile_zero(tile) memset(unit.tiles[tile], 0, 64 * tile_rows(tile))
#define _tile_loadd emulated_load
#define _tile_stored emulated_store
#define _tile_dpbsud emulated_product

#include "isa/amx.h"
