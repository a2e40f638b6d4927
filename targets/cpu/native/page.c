// Writes a token's keys and values into its pages.
#include "page.h"

typedef Stored Run __attribute__((ext_vector_type(LANES)));

INLINE float magnitude_of(const float *x, size_t count) {
  Ints largest = BITS_AS(int32_t, 1e-18f);
  for (size_t i = 0; i < count; i += LANES)
    largest = larger_magnitude(largest, load_up_to(x + i, count - i));
  return largest_magnitude(largest);
}

INLINE void to_stored(Stored run[LANES], const float *x, size_t count, float factor) {
  Run stored = CONVERT(Run, rounded(load_up_to(x, count) * factor));
  memcpy(run, &stored, sizeof stored);
}

void store_token(const Attention *op, const Sequence *sequence, size_t row) {
  const size_t position = sequence->first_position + row - sequence->first_row;
  const size_t slot = position % BLOCK, dim = op->head_dim, padded = padded_dim(op);
  for (size_t head = 0; head < op->kv_heads; head++) {
    uint8_t *page = page_of(&sequence->pages, position / BLOCK, head);
    _Alignas(CACHE_LINE) float buffer[MAX_HEAD_DIM];
    const float *key = prepared_head(op, op->k, row, head, op->kv_heads + head, buffer);
    const float *value = row_of(op->v, row) + head * dim;
    float key_factor = 1, value_factor = 1;
    if (IS_SCALED) {
      float key_scale =
          AOT_CACHE_BITS == 8 ? magnitude_of(key, dim) / TOP_LEVEL : length_of(key, dim) / LENGTH;
      key_factor = 1 / (key_scales(page)[slot] = key_scale);
      // The division by TOP_LEVEL comes later, so that the squares of weights stay normal.
      value_factor = TOP_LEVEL / (value_scales(page)[slot] = magnitude_of(value, dim));
    }
    Stored *keys = keys_of(page) + slot * PACK;
    Stored *values = values_of(page, padded) + slot / PACK * padded * PACK + slot % PACK;
    for (size_t i = 0; i < dim; i += LANES) {
      Stored run[LANES];
      to_stored(run, key + i, dim - i, key_factor);
      UNROLLED for (size_t j = 0; j < LANES; j += PACK) {
        memcpy(keys + (i + j) * BLOCK, run + j, PACK * sizeof *run);
      }
      // One at a time, since another thread may be writing the other token of the pair.
      to_stored(run, value + i, dim - i, value_factor);
      UNROLLED for (size_t j = 0; j < LANES; j++) values[(i + j) * PACK] = run[j];
    }
  }
}
