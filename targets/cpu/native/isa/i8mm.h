// NEON with the matrix multiply of Armv8.6, as in Graviton 3 and recent phones.
#include "neon_registers.h"

#define UNSIGNED_WEIGHTS true
#define MATRIX_ROWS 8
#define FEWEST_MATRIX_ROWS 6

INLINE Ints dot_bytes(Ints sum, Ints weights, int32_t x) {
  Quarters s = BITS_AS(Quarters, sum), w = BITS_AS(Quarters, weights);
  int8x8_t four = vreinterpret_s8_s32(vdup_n_s32(x));
  FOR_QUARTERS(i)
  s.parts[i] = vusdotq_lane_s32(s.parts[i], vreinterpretq_u8_s32(w.parts[i]), four, 0);
  return BITS_AS(Ints, s);
}

INLINE void claim_matrix_unit(void) {}
INLINE void release_matrix_unit(void) {}

enum { ROW_PAIRS = MATRIX_ROWS / 2, TILE_COLUMNS = 8, COLUMN_PAIRS = TILE_COLUMNS / 2 };

// One instruction multiplies two columns by two rows, over two steps. Its four sums are the first
// column's, and then the second's.
INLINE void add_two_steps(int32x4_t tile[][COLUMN_PAIRS], Operands in, size_t step, size_t column) {
  int8x16_t rows[ROW_PAIRS];
  UNROLLED for (int r = 0; r < ROW_PAIRS; r++) {
    rows[r] = vcombine_s8(vld1_s8(in.rows[2 * r].quants + 4 * step),
                          vld1_s8(in.rows[2 * r + 1].quants + 4 * step));
  }
  UNROLLED for (int c = 0; c < COLUMN_PAIRS; c += 2) {
    const int32x4x2_t columns =
        vzipq_s32(vld1q_s32((const int32_t *)in.weights[step] + column + 2 * c),
                  vld1q_s32((const int32_t *)in.weights[step + 1] + column + 2 * c));
    UNROLLED for (int i = 0; i < 2; i++) UNROLLED for (int r = 0; r < ROW_PAIRS; r++) {
      tile[r][c + i] = vusmmlaq_s32(tile[r][c + i], vreinterpretq_u8_s32(columns.val[i]), rows[r]);
    }
  }
}

INLINE void multiply_matrices(size_t, Operands in, Prefetcher *ahead, Ints sums[][2]) {
  ROLLED for (size_t column = 0; column < 2 * LANES; column += TILE_COLUMNS) {
    int32x4_t tile[ROW_PAIRS][COLUMN_PAIRS] = {};
    for (size_t step = 0; step < in.steps; step += 2) {
      prefetch(ahead, 1);
      add_two_steps(tile, in, step, column);
    }
    UNROLLED for (int r = 0; r < ROW_PAIRS; r++)
        UNROLLED for (int c = 0; c < COLUMN_PAIRS; c += 2) {
      const int32x4x2_t by_row = vuzpq_s32(tile[r][c], tile[r][c + 1]);
      vst1q_s32((int32_t *)sums[2 * r] + column + 2 * c, by_row.val[0]);
      vst1q_s32((int32_t *)sums[2 * r + 1] + column + 2 * c, by_row.val[1]);
    }
  }
}
