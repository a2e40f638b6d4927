// Attention over a paged KV cache. sequences.c says where the pages are.
#pragma once

#include "kernels.h"

enum {
  BLOCK = 16,  // tokens in a page
  MAX_HEAD_DIM = 576,
  MAX_SEQUENCES = 64,  // in one call
};

typedef struct {
  uint8_t *base;
  size_t block_stride, head_stride;
  const int32_t *blocks;  // NULL if the blocks are in order
} Pages;

// Consecutive rows of queries, and the positions of the keys that they see.
typedef struct {
  size_t first_row, rows, first_position;
  Pages pages;
  bool causal;               // otherwise a row sees the keys of later rows too
  size_t window;             // a row sees no key this far away or further; 0 for none
  size_t chunk;              // a row sees only its own run of this many positions; 0 for none
  const int32_t *lookahead;  // optional, if causal: how many later rows each of its rows sees
} Sequence;

// Writes each row's key and value to the cache, unless they are there, and then attends. The
// sequences' rows are contiguous.
void attention(Pool *pool, const Attention *op, const Sequence *sequences, size_t count);

// One segment in 8 bits, if `suits_tower_attention`. That takes a byte dot product.
bool suits_tower_attention(const EncoderAttention *op, size_t rows);
void tower_attention(Pool *pool, const EncoderAttention *op, size_t first_row, size_t rows);
