// Samples a token from each row of logits, with no sort and no copy. The first pass takes the max
// of each bucket of logits, so that later passes can skip most buckets. A "weight" is an
// unnormalized probability. The Python runtime's sampler is the reference.
#include "abi.h"
#include "functions.h"
#include "session.h"

enum { BUCKET = 256, MAX_VOCABULARY = 1 << 22, NO_TOKEN = -1 };

static const float INFINITE = __builtin_inff();

typedef struct {
  const float *logits;
  size_t buckets;
  float last_bucket[BUCKET];  // padded with minus infinity
  float *maxima;              // of each bucket
  float max;
  float logit_scale;  // log2(e) / temperature
  float min_p;
  float threshold;  // only the logits above it are candidates
} Row;

INLINE const float *bucket_of(const Row *row, size_t bucket) {
  return bucket + 1 < row->buckets ? row->logits + bucket * BUCKET : row->last_bucket;
}

// exp((logits - max) / temperature): exactly 1 at the max, and exactly 0 at minus infinity. The
// relative error of 3e-6 is too small to matter, and it is twice as fast as exponential().
INLINE Floats softmax_weights(const Row *row, Floats logits, float max) {
  const float terms[] = {1, 0.693124193f, 0.240240986f, 0.0559064267f, 0.00958285314f};
  return power_of_two(max_of((logits - max) * row->logit_scale, -127), terms, 4);
}

// False if there is a NaN, or the max is infinite. `weights`, if given, gets each bucket's weight
// relative to its own max. Doing that here hides the arithmetic behind memory reads.
INLINE bool find_maxima(Row *row, float *restrict weights) {
  Ints has_nan = 0;
  float highest = -INFINITE;
  for (size_t bucket = 0; bucket < row->buckets; bucket++) {
    const float *logits = bucket_of(row, bucket);
    Floats maxima = -INFINITE, sum = 0;
    for (size_t i = 0; i < BUCKET; i += 2 * LANES) {
      __builtin_prefetch(logits + i + 4 * BUCKET);
      __builtin_prefetch(logits + i + 4 * BUCKET + LANES);
      Floats a = load(logits + i), b = load(logits + i + LANES);
      has_nan |= (a != a) | (b != b);
      maxima = max_of(max_of(a, b), maxima);
    }
    float max = row->maxima[bucket] = max_lane(maxima);
    if (max > highest) highest = max;
    if (!weights) continue;
    for (size_t i = 0; i < BUCKET; i += LANES) sum += softmax_weights(row, load(logits + i), max);
    weights[bucket] = sum_lanes(sum);
  }
  row->max = highest;
  return !__builtin_reduce_or(has_nan) && __builtin_isfinite(highest);
}

// Makes the weights from find_maxima relative to the row's max, and returns their sum.
static double rescale(const Row *row, float *weights) {
  double total = 0;
  for (size_t i = 0; i < row->buckets; i += LANES) {
    size_t left = row->buckets - i;
    Floats scales = softmax_weights(row, load_up_to(row->maxima + i, left), row->max);
    Floats rebased = LANE_NUMBERS < (int32_t)left ? load_up_to(weights + i, left) * scales : 0;
    store_up_to(weights + i, rebased, left);
    total += sum_lanes(rebased);
  }
  return total;
}

static int32_t argmax(const Row *row) {
  size_t bucket = 0;
  while (row->maxima[bucket] != row->max) bucket++;
  size_t token = bucket * BUCKET;
  while (row->logits[token] != row->max) token++;
  return token;
}

// It stops counting once it is past `enough`.
static size_t count_above(const Row *row, float threshold, size_t enough) {
  size_t count = 0;
  for (size_t bucket = 0; bucket < row->buckets && count <= enough; bucket++) {
    if (row->maxima[bucket] <= threshold) continue;
    const float *logits = bucket_of(row, bucket);
    Ints above = 0;
    for (size_t i = 0; i < BUCKET; i += LANES) above -= load(logits + i) > threshold;
    count += __builtin_reduce_add(above);
  }
  return count;
}

// Turns a float's bits into an integer of the same order, and back.
INLINE int32_t sortable(int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }

// Bisects for a threshold that `k` logits are above, or more if they tie with the k-th.
static float top_k_threshold(const Row *row, size_t k) {
  int64_t low = sortable(BITS_AS(int32_t, -INFINITE)), high = sortable(BITS_AS(int32_t, row->max));
  while (high - low > 1) {
    int64_t middle = (low + high) / 2;
    size_t count = count_above(row, BITS_AS(float, sortable(middle)), k);
    if (count >= k) low = middle;
    if (count <= k) high = middle;
  }
  return BITS_AS(float, sortable(low));
}

INLINE Floats candidate_weights(const Row *row, Floats logits) {
  Floats weights = softmax_weights(row, logits, row->max);
  return ((logits > row->threshold) & (weights >= row->min_p)) ? weights : 0;
}

// Fills in the candidates' weight in each bucket, and returns the sum.
static double sum_buckets(const Row *row, float *restrict weights) {
  double total = 0;
  for (size_t bucket = 0; bucket < row->buckets; bucket++) {
    weights[bucket] = 0;
    if (row->maxima[bucket] <= row->threshold) continue;
    const float *logits = bucket_of(row, bucket);
    Floats sum = 0;
    for (size_t i = 0; i < BUCKET; i += LANES) sum += candidate_weights(row, load(logits + i));
    total += weights[bucket] = sum_lanes(sum);
  }
  return total;
}

// The index at which the cumulative sum reaches `*target`, which is left with the remainder.
// Whatever the rounding, a weight of zero is never picked.
static size_t inverse_cdf(const float *weights, size_t count, double *target) {
  size_t picked = 0;
  for (size_t i = 0; i < count; i++) {
    if (weights[i] == 0) continue;
    picked = i;
    if (*target <= weights[i]) return picked;
    *target -= weights[i];
  }
  *target = weights[picked];
  return picked;
}

// SplitMix64, as a number above 0 and up to 1.
static double uniform(const aot_draw *draw, uint64_t attempt) {
  uint64_t z = draw->seed + ((attempt << 32) + draw->position + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return (((z ^ z >> 31) >> 11) + 1) * 0x1p-53;
}

// Top-p by rejection sampling. A token is accepted if the likelier ones hold less than `top_p`.
// Otherwise the whole nucleus is among those, and the next attempt samples from them alone.
static int32_t sample_top_p(Row *row, const aot_draw *draw, float *of_buckets, double total) {
  float of_tokens[BUCKET];
  double limit = draw->top_p * total;
  for (uint64_t attempt = 0;; attempt++) {
    double target = uniform(draw, attempt) * total;
    size_t bucket = inverse_cdf(of_buckets, row->buckets, &target);
    const float *logits = bucket_of(row, bucket);
    for (size_t i = 0; i < BUCKET; i += LANES)
      store(of_tokens + i, candidate_weights(row, load(logits + i)));
    size_t token = bucket * BUCKET + inverse_cdf(of_tokens, BUCKET, &target);
    if (draw->top_p >= 1 || row->logits[token] == row->max) return token;
    row->threshold = row->logits[token];
    if ((total = sum_buckets(row, of_buckets)) < limit) return token;
  }
}

static int32_t sample_token(Row *row, const aot_draw *draw) {
  if (draw->temperature == 0) return find_maxima(row, NULL) ? argmax(row) : NO_TOKEN;
  row->logit_scale = LOG2_E / draw->temperature;
  float weights[row->buckets];
  if (!draw->top_k && !draw->min_p) {
    if (!find_maxima(row, weights)) return NO_TOKEN;
    return sample_top_p(row, draw, weights, rescale(row, weights));
  }
  if (!find_maxima(row, NULL)) return NO_TOKEN;
  if (draw->top_k) row->threshold = top_k_threshold(row, draw->top_k);
  return sample_top_p(row, draw, weights, sum_buckets(row, weights));
}

typedef struct {
  aot_tensor logits;
  const aot_draw *draws;
  int32_t *tokens;
} Sampling;

static void sample_row(const void *job, size_t index) {
  const Sampling *sampling = job;
  const aot_draw *draw = &sampling->draws[index];
  size_t width = sampling->logits.columns, buckets = ceil_div(width, BUCKET);
  float maxima[buckets];
  Row row = {
      .logits = (const float *)sampling->logits.data + draw->row * width,
      .buckets = buckets,
      .maxima = maxima,
      .min_p = draw->min_p,
      .threshold = -INFINITE,
  };
  for (size_t i = 0, token = (buckets - 1) * BUCKET; i < BUCKET; i++, token++)
    row.last_bucket[i] = token < width ? row.logits[token] : -INFINITE;

  sampling->tokens[index] = sample_token(&row, draw);
}

INLINE bool is_within(float value, float low, float high) { return value >= low && value <= high; }

const char *aot_sample(aot_session *session, const aot_tensor *logits, const aot_draw *draws,
                       uint64_t count, int32_t *tokens) {
  if (logits->columns < 1 || logits->columns > MAX_VOCABULARY)
    return "the vocabulary's size is out of range";
  for (const aot_draw *draw = draws; draw < draws + count; draw++) {
    if (draw->row >= logits->rows) return "a draw's row is out of range";
    if (draw->temperature != 0 && !is_within(draw->temperature, 1e-30f, 1e30f))
      return "a temperature is out of range";
    if (!is_within(draw->top_p, 0, 1) || !is_within(draw->min_p, 0, 1))
      return "top_p or min_p is out of range";
  }
  pool_run(session->pool, sample_row, &(Sampling){*logits, draws, tokens}, count);
  return NULL;
}
