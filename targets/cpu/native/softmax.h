// The inner loop of flash attention: an online softmax of some queries over a range of keys.
#pragma once

#include "page.h"

// One query head of one token.
typedef struct {
  float scale;  // dequantizes q @ k into a score, in base 2
  int32_t first_key, end_key;
  int32_t position, head;
  const Quant *quants;
} Query;

// A query's running max, sum and unnormalized output, over the keys so far.
typedef struct {
  Floats sum;  // of exp2(score - max), lane by lane
  float max;
  Floats values[];
} SoftmaxState;

INLINE size_t softmax_state_bytes(const Attention *op) {
  return sizeof(SoftmaxState) + padded_dim(op) * sizeof(float);
}

INLINE SoftmaxState *state_at(const Attention *op, void *first, size_t index) {
  return (SoftmaxState *)((uint8_t *)first + index * softmax_state_bytes(op));
}

// Queries are in order of position. `start` is a multiple of 128.
void online_softmax(const Attention *op, const Pages *pages, size_t kv_head, const Query *queries,
                    size_t count, int32_t start, int32_t end, SoftmaxState *states);

void merge_states(const Attention *op, SoftmaxState *earlier, const SoftmaxState *later);
