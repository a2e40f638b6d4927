// Paged attention for one new token of each request. It also normalizes and rotates the heads, and
// adds the token to the cache. The grid is [groups of query heads, splits of a context, requests].
// Constants: HEADS, KV_HEADS, HEAD_DIM, AXES, PAIRS, ROTARY_SCALE, HAS_NORM, EPSILON, SCALE,
// WINDOW, BLOCK_SIZE, GROUP (the query heads that a block takes), TEAM and DEPTH.
#include "halves.h"

// A team of lanes takes a key at a time, and each of them a slice of it.
constexpr int SLICE = 8, SLICES = HEAD_DIM / SLICE, TEAMS = THREADS / TEAM;
// In each round, a team loads DEPTH keys and values before it uses any.
constexpr int ROUND_KEYS = TEAMS * DEPTH;
constexpr float LOWEST = -3e38f, LOG2_E = 1.44269504f;

using Head = uint4[SLICES];
using Slice = float[SLICE];

// A softmax over some of the keys, not yet divided by its total. launches.py knows its size.
struct Partial {
  float peak, total, values[HEAD_DIM];
};

struct Merged {
  float peak, total, value;
};

__device__ void unpack(uint4 packed, Slice &x) {
  Half2 pairs[] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
  for (int i = 0; i < SLICE / 2; i++) {
    float2 pair = to_floats(pairs[i]);
    x[2 * i] = pair.x;
    x[2 * i + 1] = pair.y;
  }
}

__device__ uint4 pack(const Slice &x) {
  return {to_halves(x[0], x[1]), to_halves(x[2], x[3]), to_halves(x[4], x[5]),
          to_halves(x[6], x[7])};
}

// Where a head has fewer slices than a team has lanes, the spare ones repeat the last.
__device__ bool is_spare_lane() { return threadIdx.x % TEAM >= SLICES; }

__device__ float dot_over_team(const Slice &a, const Slice &b) {
  float sum = 0;
  for (int i = 0; i < SLICE; i++) sum += a[i] * b[i];
  return sum_over_lanes(is_spare_lane() ? 0 : sum, 1, TEAM);
}

__device__ void normalize(Slice &x, const Slice &gains) {
  float inverse_rms = rsqrtf(dot_over_team(x, x) / HEAD_DIM + float(EPSILON));
  for (int i = 0; i < SLICE; i++) x[i] *= inverse_rms * gains[i];
}

// One lane's share of a token's rotation. Each slice has a partner, half the rotated width away.
struct Rotation {
  Slice cosines, sines;
  int partner_lane;

  __device__ Rotation(const int (&position)[AXES], const float (*frequencies)[PAIRS], int slice) {
    __shared__ float table[2][PAIRS];
    if (threadIdx.x < PAIRS) {
      float angle = 0;
      for (int i = 0; i < AXES; i++) angle += position[i] * frequencies[i][threadIdx.x];
      table[0][threadIdx.x] = cosf(angle) * float(ROTARY_SCALE);
      table[1][threadIdx.x] = sinf(angle) * float(ROTARY_SCALE);
    }
    __syncthreads();
    constexpr int HALF = PAIRS / SLICE;
    bool is_first = slice < HALF, is_rotated = slice < 2 * HALF;
    partner_lane = threadIdx.x % LANES + (is_first ? HALF : -HALF);
    for (int i = 0; i < SLICE; i++) {
      int pair = slice % HALF * SLICE + i;
      cosines[i] = is_rotated ? table[0][pair] : 1;
      sines[i] = is_rotated ? (is_first ? -table[1][pair] : table[1][pair]) : 0;
    }
  }

  __device__ void apply(Slice &x) const {
#pragma unroll
    for (int i = 0; i < SLICE; i++) {
      x[i] = x[i] * cosines[i] + __shfl_sync(ALL_LANES, x[i], partner_lane) * sines[i];
    }
  }
};

// One lane's share of a warp's softmax. The peak is the whole warp's, so its teams simply add up.
struct Softmax {
  float peak = LOWEST, total = 0;
  Slice sums = {};

  __device__ void raise_peak(const float (&scores)[DEPTH]) {
    float highest = peak;
    for (float score : scores) highest = fmaxf(highest, score);
#pragma unroll
    for (int bit = TEAM; bit < LANES; bit *= 2) {
      highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, bit));
    }
    float shrink = exp2f(peak - highest);
    peak = highest;
    total *= shrink;
    for (float &sum : sums) sum *= shrink;
  }

  __device__ void add(float score, const Slice &value) {
    float weight = score == LOWEST ? 0 : exp2f(score - peak);
    total += weight;
    for (int i = 0; i < SLICE; i++) sums[i] += weight * value[i];
  }

  __device__ void store(Partial &partial) const {
    int lane = threadIdx.x % LANES;
    partial.peak = peak;
    partial.total = sum_over_lanes(total, TEAM, LANES);
#pragma unroll
    for (int i = 0; i < SLICE; i++) {
      float sum = sum_over_lanes(sums[i], TEAM, LANES);
      if (lane < SLICES) partial.values[lane * SLICE + i] = sum;
    }
  }
};

template <class Partials>
__device__ Merged merge(Partials *partials, int count, int head, int column) {
  Merged merged = {LOWEST, 0, 0};
#pragma unroll 8
  for (int i = 0; i < count; i++) merged.peak = fmaxf(merged.peak, partials[i][head].peak);
#pragma unroll 8
  for (int i = 0; i < count; i++) {
    float weight = exp2f(partials[i][head].peak - merged.peak);
    merged.total += weight * partials[i][head].total;
    merged.value += weight * partials[i][head].values[column];
  }
  return merged;
}

// Whether all the other blocks have arrived. The counter is then zero again.
__device__ bool arrives_last(unsigned *counter, int blocks) {
  __shared__ bool is_last;
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) {
    is_last = atomicInc(counter, blocks - 1) == blocks - 1;
    __threadfence();
  }
  __syncthreads();
  return is_last;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    attention(const Head (*qkv)[HEADS + 2 * KV_HEADS], const Slice *q_norm, const Slice *k_norm,
              const int (*positions)[AXES], const float (*frequencies)[PAIRS],
              Head (*keys)[KV_HEADS], Head (*values)[KV_HEADS], const int *past_lengths,
              const int *block_table, Half (*result)[HEADS][HEAD_DIM], int table_width,
              volatile Partial (*of_splits)[GROUP], unsigned *arrivals) {
  __shared__ Partial of_warps[WARPS][GROUP];
  let_next_kernel_start();
  int first_head = blockIdx.x * GROUP, kv_head = first_head / (HEADS / KV_HEADS);
  int split = blockIdx.y, request = blockIdx.z;
  int team = threadIdx.x / TEAM, slice = min((int)threadIdx.x % TEAM, SLICES - 1);

  // A short context leaves some splits with nothing, and one of a single round needs no merging.
  int position = past_lengths[request], seen = WINDOW ? min(position + 1, WINDOW) : position + 1;
  int rounds = (seen + ROUND_KEYS - 1) / ROUND_KEYS;
  int share = (rounds + gridDim.y - 1) / gridDim.y * ROUND_KEYS,
      splits = (seen + share - 1) / share;
  if (split >= splits) return;
  int start = position + 1 - seen + split * share, end = min(start + share, position + 1);

  auto slot_of = [&](unsigned token) {
    size_t block = block_table[request * table_width + token / BLOCK_SIZE];
    return block * BLOCK_SIZE + token % BLOCK_SIZE;
  };
  uint4 loaded_keys[DEPTH], loaded_values[DEPTH];
  auto load_round = [&] {
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      size_t slot = slot_of(min(start + i * TEAMS + team, end - 1));
      loaded_keys[i] = load_early(&keys[slot][kv_head][slice]);
      loaded_values[i] = load_early(&values[slot][kv_head][slice]);
    }
  };
  load_round();
  size_t new_slot = slot_of(position);
  Slice q_gains, k_gains;
  for (int i = 0; HAS_NORM && i < SLICE; i++) {
    q_gains[i] = q_norm[slice][i];
    k_gains[i] = k_norm[slice][i];
  }
  Rotation rotation(positions[request], frequencies, slice);

  wait_for_earlier_kernels();
  uint4 new_key = load_early(&qkv[request][HEADS + kv_head][slice]);
  uint4 new_value = load_early(&qkv[request][HEADS + KV_HEADS + kv_head][slice]);
  Slice queries[GROUP], key, value;
  for (int head = 0; head < GROUP; head++) {
    unpack(load_early(&qkv[request][first_head + head][slice]), queries[head]);
  }
  unpack(new_key, key);
#pragma unroll
  for (int head = 0; head < GROUP; head++) {
    if (HAS_NORM) normalize(queries[head], q_gains);
    rotation.apply(queries[head]);
  }
  if (HAS_NORM) normalize(key, k_gains);
  rotation.apply(key);
  new_key = pack(key);
  if (split == 0 && threadIdx.x < SLICES) {
    keys[new_slot][kv_head][slice] = new_key;
    values[new_slot][kv_head][slice] = new_value;
  }

  Softmax softmaxes[GROUP];
  while (true) {
    float scores[GROUP][DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      int token = start + i * TEAMS + team;
      if (token >= position) loaded_keys[i] = new_key, loaded_values[i] = new_value;
      unpack(loaded_keys[i], key);
#pragma unroll
      for (int head = 0; head < GROUP; head++) {
        float score = dot_over_team(queries[head], key) * (float(SCALE) * LOG2_E);
        scores[head][i] = token < end ? score : LOWEST;
      }
    }
#pragma unroll
    for (int head = 0; head < GROUP; head++) softmaxes[head].raise_peak(scores[head]);
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      unpack(loaded_values[i], value);
      for (int head = 0; head < GROUP; head++) softmaxes[head].add(scores[head][i], value);
    }
    start += ROUND_KEYS;
    if (start >= end) break;
    load_round();
  }

#pragma unroll
  for (int head = 0; head < GROUP; head++)
    softmaxes[head].store(of_warps[threadIdx.x / LANES][head]);
  __syncthreads();
  int place = request * gridDim.x + blockIdx.x;
  of_splits += place * gridDim.y;
  for (int i = threadIdx.x; i < GROUP * HEAD_DIM; i += THREADS) {
    int head = i / HEAD_DIM, column = i % HEAD_DIM;
    Merged merged = merge(of_warps, WARPS, head, column);
    if (splits == 1) {
      result[request][first_head + head][column] = to_half(merged.value / merged.total);
    } else {
      volatile Partial &own = of_splits[split][head];
      own.values[column] = merged.value;
      if (column == 0) own.peak = merged.peak, own.total = merged.total;
    }
  }
  if (splits == 1 || !arrives_last(&arrivals[place], splits)) return;
  for (int i = threadIdx.x; i < GROUP * HEAD_DIM; i += THREADS) {
    int head = i / HEAD_DIM, column = i % HEAD_DIM;
    Merged merged = merge(of_splits, splits, head, column);
    result[request][first_head + head][column] = to_half(merged.value / merged.total);
  }
}
