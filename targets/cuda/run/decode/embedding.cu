// A block takes one token's row.
#include "matrix.h"

extern "C" __global__ void embedding(const int *ids, const Levels *levels, const Half *scales,
                                     const unsigned char *zero_points, Halves<RUN> *result) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  Matrix matrix = {levels, scales, zero_points};
  for (int run = threadIdx.x; run < COLUMNS / RUN; run += THREADS) {
    result[blockIdx.x * (COLUMNS / RUN) + run] = matrix.load(ids[blockIdx.x], run).weights();
  }
}
