// What the generated code defines, and what it is given.
#pragma once

#include <stdbool.h>

#include "abi.h"
#include "kernels.h"

typedef struct {
  Pool *pool;
  const uint8_t *weights;
  const aot_tensor *tensors;
  uint8_t *workspace;
  size_t rows;  // the most that any value has; the workspace's offsets are per row
  uint64_t *op_nanoseconds;
} Frame;

typedef struct {
  size_t tensor_count;
  size_t workspace_row_bytes;
  size_t (*tallest)(const aot_tensor *tensors);
  const char *(*check)(const aot_tensor *tensors);
  void (*run)(const Frame *frame);
} Program;

extern const Program PROGRAMS[];
extern const size_t PROGRAM_COUNT, WEIGHTS_BYTES;

static inline size_t max_size(size_t a, size_t b) { return a > b ? a : b; }

static inline void *planned(const Frame *frame, size_t offset) {
  return frame->workspace + offset * frame->rows;
}

// For profiling: adds the time since `start` to the op's total, and returns the time now.
uint64_t lap(const Frame *frame, size_t op, uint64_t start);

static inline bool all_below(aot_tensor indices, int64_t limit) {
  const int32_t *values = indices.data;
  for (int64_t i = 0; i < indices.rows * indices.columns; i++)
    if (values[i] < 0 || values[i] >= limit) return false;
  return true;
}
