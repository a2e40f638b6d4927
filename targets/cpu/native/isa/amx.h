// AMX, as in Xeons from Sapphire Rapids on. Few rows, and all but int8 layers, go to VNNI.
#include "avx512vnni.h"

#define MATRIX_ROWS 32
#define FEWEST_MATRIX_ROWS 9

// Every tile is 16 rows of 64 bytes. Tiles 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights.
enum { AMX_ROWS = 16, AMX_BYTES = 64 };

// The host's own code may use the unit between our calls, so each block sets it up anew.
INLINE void claim_matrix_unit(void) {
  static const struct {
    _Alignas(64) uint8_t palette;
    uint8_t start_row, reserved[14];
    uint16_t bytes[16];
    uint8_t rows[16];
  } config = {.palette = 1, .bytes = {[0 ... 7] = AMX_BYTES}, .rows = {[0 ... 7] = AMX_ROWS}};
  _tile_loadconfig(&config);
}

INLINE void release_matrix_unit(void) { _tile_release(); }

INLINE void multiply_matrices(size_t rows, Operands in, Prefetcher *ahead, Ints sums[][2]) {
  const bool has_lower = rows > AMX_ROWS;
  const size_t pitch = sizeof *sums;
  _tile_zero(0), _tile_zero(1), _tile_zero(2), _tile_zero(3);
  for (size_t step = 0; step < in.steps; step += AMX_ROWS) {
    prefetch(ahead, 2 * AMX_ROWS);
    _tile_loadd(4, in.rows[0].quants + 4 * step, sizeof *in.rows);
    _tile_loadd(6, &in.weights[step][0], pitch);
    _tile_dpbsud(0, 4, 6);
    _tile_loadd(7, &in.weights[step][1], pitch);
    _tile_dpbsud(1, 4, 7);
    if (!has_lower) continue;
    _tile_loadd(5, in.rows[AMX_ROWS].quants + 4 * step, sizeof *in.rows);
    _tile_dpbsud(2, 5, 6);
    _tile_dpbsud(3, 5, 7);
  }
  _tile_stored(0, &sums[0][0], pitch);
  _tile_stored(1, &sums[0][1], pitch);
  if (!has_lower) return;
  _tile_stored(2, &sums[AMX_ROWS][0], pitch);
  _tile_stored(3, &sums[AMX_ROWS][1], pitch);
}
