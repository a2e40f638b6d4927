// A linear layer for a few tokens, with any RMS norm before it, and a gate or a residual after it.
// A block takes 16 rows of the matrix, and its warps share their columns.
// Constants: those of matrix.h, OUTPUTS, HAS_NORM, EPSILON, IS_GATED, IS_FLOAT32, TILES and DEPTH.
#include "matrix.h"

// In `mma`, a quad of lanes holds two rows that lie 8 apart, and one of a tile's 8 tokens. A sum
// may take its terms in any order, so each lane takes one run of both, and a quad a chunk.
constexpr int QUAD = 4, QUADS = LANES / QUAD, TOKENS = TILES * QUADS;
constexpr int RUNS = COLUMNS / RUN, CHUNKS = RUNS / QUAD;
// In each round, a warp loads DEPTH chunks before it uses any.
constexpr int ROUNDS = (CHUNKS + WARPS * DEPTH - 1) / (WARPS * DEPTH);
// Where there is a gate, a quad's two rows are a gate and its up.
constexpr int BLOCK_OUTPUTS = IS_GATED ? QUADS : 2 * QUADS;
constexpr int OWN_TOKENS = (TOKENS * BLOCK_OUTPUTS + THREADS - 1) / THREADS;

#if IS_FLOAT32
using Result = float;
__device__ float to_result(float x) { return x; }
#else
using Result = Half;
__device__ Half to_result(float x) { return to_half(x); }
#endif

using Row = Halves<RUN>[RUNS];

// Calls `visit` with the place in the round and the number of each of this lane's runs.
template <class Visit>
__device__ void for_each_run(int round, Visit visit) {
  int first_chunk = (round * WARPS + threadIdx.x / LANES) * DEPTH;
#pragma unroll
  for (int i = 0; i < DEPTH; i++) {
    if (CHUNKS % (WARPS * DEPTH) == 0 || first_chunk + i < CHUNKS) {
      visit(i, (first_chunk + i) * QUAD + threadIdx.x % QUAD);
    }
  }
}

// Its rounding to float16 is one more of the size that each activation has anyway.
__device__ void find_inverse_rms(const Row *(&rows)[TILES], Half2 (&inverse_rms)[TILES]) {
  __shared__ float squares[WARPS][TOKENS];
  int warp = threadIdx.x / LANES, quad = threadIdx.x % LANES / QUAD;
#pragma unroll
  for (int tile = 0; tile < TILES; tile++) {
    float2 sum = {0, 0};
    for (int round = 0; round < ROUNDS; round++) {
      for_each_run(round, [&](int, int run) {
        Halves<RUN> x = (*rows[tile])[run];
        for (Half2 pair : x.pairs) {
          float2 values = to_floats(pair);
          sum = {sum.x + values.x * values.x, sum.y + values.y * values.y};
        }
      });
    }
    squares[warp][tile * QUADS + quad] = sum_over_lanes(sum.x + sum.y, 1, QUAD);
  }
  __syncthreads();
#pragma unroll
  for (int tile = 0; tile < TILES; tile++) {
    constexpr float LARGEST_HALF = 65504;
    float sum = 0;
    for (int other = 0; other < WARPS; other++) sum += squares[other][tile * QUADS + quad];
    float inverse = rsqrtf(sum / COLUMNS + float(EPSILON));
    inverse_rms[tile] = twice(to_half(inverse > LARGEST_HALF ? LARGEST_HALF : inverse));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    linear(const Row *x, const Halves<RUN> *norm_weight, const Levels *levels, const Half *scales,
           const unsigned char *zero_points, const Half *bias, const Half (*residual)[OUTPUTS],
           Result (*result)[OUTPUTS], int tokens) {
  __shared__ Halves<RUN> norm[HAS_NORM ? RUNS : 1];
  __shared__ float partial_sums[WARPS][TOKENS][2 * QUADS + 1];  // odd, to spread over the banks
  let_next_kernel_start();
  int warp = threadIdx.x / LANES, quad = threadIdx.x % LANES / QUAD, lane = threadIdx.x % QUAD;
  int first_output = blockIdx.x * BLOCK_OUTPUTS;
  int rows[] = {first_output + quad, first_output + quad + (IS_GATED ? OUTPUTS : QUADS)};

  Matrix matrix = {levels, scales, zero_points};
  Run loaded[DEPTH][2];
  auto load = [&](int i, int run) {
    loaded[i][0] = matrix.load(rows[0], run);
    loaded[i][1] = matrix.load(rows[1], run);
  };
  for_each_run(0, load);
#pragma unroll 1
  for (int run = threadIdx.x; HAS_NORM && run < RUNS; run += THREADS) norm[run] = norm_weight[run];
  // At the end, a thread finishes one output for a few tokens.
  int column = threadIdx.x % BLOCK_OUTPUTS, output = min(first_output + column, OUTPUTS - 1);
  auto own_token = [](int i) { return (i * THREADS + (int)threadIdx.x) / BLOCK_OUTPUTS; };
  Half own_bias = bias ? bias[output] : 0, up_bias = IS_GATED && bias ? bias[OUTPUTS + output] : 0;

  wait_for_earlier_kernels();
  Half residuals[OWN_TOKENS];
  for (int i = 0; i < OWN_TOKENS; i++) {
    residuals[i] = residual ? residual[min(own_token(i), tokens - 1)][output] : 0;
  }
  const Row *inputs[TILES];
  for (int tile = 0; tile < TILES; tile++) inputs[tile] = &x[min(tile * QUADS + quad, tokens - 1)];
  Half2 inverse_rms[TILES];
  if (HAS_NORM) find_inverse_rms(inputs, inverse_rms);
  float sums[TILES][4] = {};  // for the lane's first row and two tokens, and then for its second
  for (int round = 0; round < ROUNDS; round++) {
    if (round) for_each_run(round, load);
    for_each_run(round, [&](int i, int run) {
      Halves<RUN> upper = loaded[i][0].weights(), lower = loaded[i][1].weights();
#pragma unroll
      for (int tile = 0; tile < TILES; tile++) {
        Halves<RUN> input = (*inputs[tile])[run];
        if (HAS_NORM) {
          Halves<RUN> gains = norm[run];
          for (int p = 0; p < RUN / 2; p++) {
            input.pairs[p] = multiply(multiply(input.pairs[p], inverse_rms[tile]), gains.pairs[p]);
          }
        }
        for (int p = 0; p < RUN / 2; p += 2) {
          mma(sums[tile], {upper.pairs[p], lower.pairs[p], upper.pairs[p + 1], lower.pairs[p + 1]},
              {input.pairs[p], input.pairs[p + 1]});
        }
      }
    });
  }

#pragma unroll
  for (int i = 0; i < 4 * TILES; i++) {
    int token = i / 4 * QUADS + 2 * lane + i % 2;
    partial_sums[warp][token][i % 4 / 2 * QUADS + quad] = sums[i / 4][i % 4];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < OWN_TOKENS; i++) {
    int token = own_token(i);
    if (token >= tokens || first_output + column >= OUTPUTS) break;
    float sum = to_float(own_bias), up = to_float(up_bias);
    for (int other = 0; other < WARPS; other++) {
      sum += partial_sums[other][token][column];
      if (IS_GATED) up += partial_sums[other][token][QUADS + column];
    }
    if (IS_GATED) sum = sum / (1 + expf(-sum)) * up;
    result[token][output] = to_result(sum + to_float(residuals[i]));
  }
}
