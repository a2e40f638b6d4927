// Draws tokens as runtime/engine/topk_topp_sampler.py does. One block takes one draw.
// NVRTC compiles it with no headers.

constexpr int LANES = 32, WARPS = 32, THREADS = LANES * WARPS;
constexpr unsigned ALL_LANES = 0xffffffff;
constexpr int NOT_FINITE = -1;
constexpr int DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS;

// sampler.py lays out the same fields.
struct Draw {
  unsigned long long seed;
  double top_p;
  int position, row, top_k;
  float inverse_temperature;  // 0 for the likeliest token
  float min_p;
  int token;  // the result
};

// The tokens that may be drawn are those whose logit has at least the rank `cutoff`.
struct Candidates {
  const float *logits;
  float peak, inverse_temperature, min_p;
  unsigned cutoff;
};

// Ranks are ordered as the floats are. Both zeros have one rank, and a NaN has the highest.
__device__ unsigned rank_of(float logit) {
  if (isnan(logit)) return ~0u;
  unsigned bits = logit == 0 ? 0 : __float_as_uint(logit);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

// Of equal logits, the first.
__device__ int likeliest_token(const float *logits, int count) {
  __shared__ unsigned long long best;  // a rank, and then the complement of its token
  if (threadIdx.x == 0) best = 0;
  __syncthreads();
  unsigned long long own = 0;
#pragma unroll 16
  for (int token = threadIdx.x; token < count; token += THREADS) {
    own = max(own, (unsigned long long)rank_of(logits[token]) << 32 | ~(unsigned)token);
  }
  for (int lane = LANES / 2; lane; lane /= 2) own = max(own, __shfl_xor_sync(ALL_LANES, own, lane));
  if (threadIdx.x % LANES == 0) atomicMax(&best, own);
  __syncthreads();
  return ~(unsigned)best;
}

// A radix select, which finds one digit of the rank in each pass.
__device__ unsigned kth_highest_rank(const float *logits, int count, int k) {
  __shared__ int histogram[DIGITS];
  unsigned found = 0, known_bits = 0;
  for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
    if (threadIdx.x < DIGITS) histogram[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll 8
    for (int token = threadIdx.x; token < count; token += THREADS) {
      unsigned rank = rank_of(__ldg(&logits[token]));
      if ((rank & known_bits) == found) atomicAdd(&histogram[(rank >> shift) % DIGITS], 1);
    }
    __syncthreads();
    unsigned digit = DIGITS - 1;
    while (histogram[digit] < k) k -= histogram[digit--];
    found |= digit << shift;
    known_bits |= (DIGITS - 1u) << shift;
    __syncthreads();
  }
  return found;
}

__device__ float weight_of(const Candidates &candidates, int token) {
  float logit = candidates.logits[token];
  float weight = expf((logit - candidates.peak) * candidates.inverse_temperature);
  return rank_of(logit) >= candidates.cutoff && weight >= candidates.min_p ? weight : 0;
}

__device__ int span_length(int begin, int end) { return (end - begin + WARPS - 1) / WARPS; }

// Each warp sums the weights in one span of these tokens. Returns the sum of the sums.
__device__ double sum_spans(const Candidates &candidates, int begin, int end, float *sums) {
  int warp = threadIdx.x / LANES, length = span_length(begin, end);
  int first = begin + warp * length, last = min(end, first + length);
  float sum = 0;
#pragma unroll 8
  for (int token = first + threadIdx.x % LANES; token < last; token += LANES) {
    sum += weight_of(candidates, token);
  }
  for (int lane = LANES / 2; lane; lane /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, lane);
  __syncthreads();  // others may still read the last sums
  if (threadIdx.x % LANES == 0) sums[warp] = sum;
  __syncthreads();
  double total = 0;
  for (int span = 0; span < WARPS; span++) total += sums[span];
  return total;
}

// The token where the running sum reaches this share of `total`. `sums` are the whole row's.
// A share is above 0 and up to 1, so that a weight of zero is never picked.
__device__ int pick(const Candidates &candidates, int count, float *sums, double total,
                    double share) {
  int begin = 0, end = count;
  while (true) {
    double target = share * total, before = 0;
    int span = 0, length = span_length(begin, end);
    while (span < WARPS - 1 && before + sums[span] < target) before += sums[span++];
    share = min((target - before) / sums[span], 1.0);
    begin += span * length;
    end = min(end, begin + length);
    if (length == 1) return begin;
    total = sum_spans(candidates, begin, end, sums);
  }
}

// SplitMix64.
__device__ double uniform(const Draw &draw, unsigned long long attempt) {
  unsigned long long z = draw.seed + ((attempt << 32) + draw.position + 1) * 0x9E3779B97F4A7C15;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
  z = (z ^ z >> 27) * 0x94D049BB133111EB;
  return (((z ^ z >> 31) >> 11) + 1) * 0x1p-53;
}

// Top-p by rejection: a token stands if likelier ones sum to below `top_p`. Otherwise the next
// attempt is among those alone.
__device__ int draw_from_nucleus(Candidates candidates, int count, const Draw &draw) {
  __shared__ float sums[WARPS];
  double total = sum_spans(candidates, 0, count, sums), limit = draw.top_p * total;
  for (int attempt = 0;; attempt++) {
    int token = pick(candidates, count, sums, total, uniform(draw, attempt));
    if (draw.top_p >= 1 || candidates.logits[token] == candidates.peak) return token;
    candidates.cutoff = rank_of(candidates.logits[token]) + 1;
    total = sum_spans(candidates, 0, count, sums);
    if (total < limit) return token;
  }
}

__device__ int draw_token(const float *logits, int count, const Draw &draw) {
  int likeliest = likeliest_token(logits, count);
  if (!isfinite(logits[likeliest])) return NOT_FINITE;
  if (!draw.inverse_temperature) return likeliest;
  Candidates candidates = {logits, logits[likeliest], draw.inverse_temperature, draw.min_p, 0};
  if (draw.top_k) candidates.cutoff = kth_highest_rank(logits, count, draw.top_k);
  return draw_from_nucleus(candidates, count, draw);
}

// `draws` is in the host's memory, so only one thread reads it.
extern "C" __global__ void __launch_bounds__(THREADS)
    sample_tokens(const float *logits, int vocab_size, Draw *draws) {
  __shared__ Draw draw;
  if (threadIdx.x == 0) draw = draws[blockIdx.x];
  __syncthreads();
  int token = draw_token(logits + (long long)draw.row * vocab_size, vocab_size, draw);
  if (threadIdx.x == 0) draws[blockIdx.x].token = token;
}
