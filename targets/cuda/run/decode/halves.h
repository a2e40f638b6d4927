// What all the kernels share. launches.py defines each one's constants.
#pragma once
#include "ptx.h"

constexpr int LANES = 32, WARPS = THREADS / LANES;
constexpr unsigned ALL_LANES = 0xffffffff;

template <int COUNT>
struct alignas(16) Halves {
  Half2 pairs[COUNT / 2];
};

__device__ float to_float(Half x) { return to_floats(x).x; }
__device__ Half to_half(float x) { return to_halves(x, 0); }
__device__ Half2 twice(Half x) { return x * 0x10001u; }

// Over the lanes whose numbers differ only in the bits from `low` up to `high`, exclusive.
__device__ float sum_over_lanes(float x, int low, int high) {
#pragma unroll
  for (int bit = low; bit < high; bit *= 2) x += __shfl_xor_sync(ALL_LANES, x, bit);
  return x;
}
