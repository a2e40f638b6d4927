// The online softmax of some queries over a range of keys.
#pragma once

#include "page.h"

// One query head of one token.
typedef struct {
  float scale;  // turns its levels' product with a key into a score, in units of log 2
  int32_t first_key, end_key;
  const Level *levels;
} Query;

// What a query has gathered from the keys so far.
typedef struct {
  Floats total;  // of the weights, lane by lane
  float peak;
  Floats values[];
} Gathered;

INLINE size_t gathered_bytes(const Attention *op) {
  return sizeof(Gathered) + padded_dim(op) * sizeof(float);
}

INLINE Gathered *gathered_at(const Attention *op, void *first, size_t index) {
  return (Gathered *)((uint8_t *)first + index * gathered_bytes(op));
}

// Queries are in order of position. `start` is a multiple of 128.
void gather(const Attention *op, const Pages *pages, size_t kv_head, const Query *queries,
            size_t count, int32_t start, int32_t end, Gathered *gathered);

void merge(const Attention *op, Gathered *earlier, const Gathered *later);
