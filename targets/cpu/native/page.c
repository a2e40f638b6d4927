// Quantizes a token's keys and values, and writes them to the KV cache.
#include "page.h"

typedef KvType KvVector __attribute__((ext_vector_type(LANES)));

INLINE float absmax(const float *x, size_t count) {
  Ints largest = BITS_AS(int32_t, 1e-18f);
  for (size_t i = 0; i < count; i += LANES)
    largest = absmax_update(largest, load_up_to(x + i, count - i));
  return absmax_reduce(largest);
}

INLINE void quantize_kv(KvType elements[LANES], const float *x, size_t count, float factor) {
  KvVector stored = CONVERT(KvVector, rounded(load_up_to(x, count) * factor));
  memcpy(elements, &stored, sizeof stored);
}

void store_kv(const Attention *op, const Sequence *sequence, size_t row) {
  const size_t position = sequence->first_position + row - sequence->first_row;
  const size_t slot = position % BLOCK, dim = op->head_dim, padded = padded_dim(op);
  for (size_t head = 0; head < op->kv_heads; head++) {
    uint8_t *page = page_of(&sequence->pages, position / BLOCK, head);
    _Alignas(CACHE_LINE) float buffer[MAX_HEAD_DIM];
    const float *key = prepared_head(op, op->k, row, head, op->kv_heads + head, buffer);
    const float *value = row_of(op->v, row) + head * dim;
    float key_factor = 1, value_factor = 1;
    if (QUANTIZED) {
      float key_scale = AOT_CACHE_BITS == 8 ? absmax(key, dim) / QMAX : l2_norm(key, dim) / QNORM;
      key_factor = 1 / (key_scales(page)[slot] = key_scale);
      // The division by QMAX comes later, or squared probabilities would be subnormal.
      value_factor = QMAX / (value_scales(page)[slot] = absmax(value, dim));
    }
    KvType *keys = keys_of(page) + slot * PACK;
    KvType *values = values_of(page, padded) + slot / PACK * padded * PACK + slot % PACK;
    for (size_t i = 0; i < dim; i += LANES) {
      KvType elements[LANES];
      quantize_kv(elements, key + i, dim - i, key_factor);
      UNROLLED for (size_t j = 0; j < LANES; j += PACK) {
        memcpy(keys + (i + j) * BLOCK, elements + j, PACK * sizeof *elements);
      }
      // One at a time, since another thread may be writing the other token of the pair.
      quantize_kv(elements, value + i, dim - i, value_factor);
      UNROLLED for (size_t j = 0; j < LANES; j++) values[(i + j) * PACK] = elements[j];
    }
  }
}
