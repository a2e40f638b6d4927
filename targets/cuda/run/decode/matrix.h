// Reads a matrix as the package stores it, in runs of 16 weights.
// Constants: COLUMNS, BITS, GROUP (the weights that share a scale) and HAS_ZERO_POINTS.
#pragma once
#include "halves.h"

constexpr int RUN = 16, GROUPS = COLUMNS / GROUP;
// A byte below this one's high byte makes the float16 of 1024 plus that byte.
constexpr Half2 BOTH_1024 = 0x64006400;

#if BITS == 8
using Levels = uint4;
__device__ uint4 to_bytes(uint4 levels) { return levels; }
#else
using Levels = uint2;
__device__ uint4 to_bytes(uint2 levels) {
  constexpr unsigned LOW = 0x0f0f0f0f, FIRST_FOUR = 0x5140, LAST_FOUR = 0x7362;
  auto four = [](unsigned eight, unsigned which) {
    return __byte_perm(eight & LOW, eight >> 4 & LOW, which);
  };
  return {four(levels.x, FIRST_FOUR), four(levels.x, LAST_FOUR), four(levels.y, FIRST_FOUR),
          four(levels.y, LAST_FOUR)};
}
#endif

struct Run {
  Levels levels;
  Half scale;
  unsigned char zero_point;

  __device__ Halves<RUN> weights() const {
    uint4 bytes = to_bytes(levels);
    unsigned words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
    Halves<RUN> result;
#pragma unroll
    for (int pair = 0; pair < RUN / 2; pair++) {
      Half2 raised = __byte_perm(words[pair / 2], BOTH_1024, pair % 2 ? 0x5352 : 0x5150);
      result.pairs[pair] = multiply(subtract(raised, BOTH_1024 | twice(zero_point)), twice(scale));
    }
    return result;
  }
};

struct Matrix {
  const Levels *levels;
  const Half *scales;
  const unsigned char *zero_points;

  __device__ Run load(size_t row, int run) const {
    int group = run * RUN / GROUP;
    unsigned char zero_point = 1 << (BITS - 1);
    if (HAS_ZERO_POINTS) {
      zero_point = zero_points[row * ((GROUPS + 1) / 2) + group / 2] >> group % 2 * 4 & 15;
    }
    return {load_early(&levels[row * (COLUMNS / RUN) + run]), scales[row * GROUPS + group],
            zero_point};
  }
};
