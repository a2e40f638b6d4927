// Draws a token from each row of logits, with no sort and no copy of the row. A row is summed up by
// buckets, so that after the first pass only those that can matter are read again.
// runtime/engine/drawing.py is the reference.
#include "abi.h"
#include "functions.h"
#include "session.h"

enum { BUCKET = 256, MAX_VOCABULARY = 1 << 22, NO_TOKEN = -1 };

static const float INFINITE = __builtin_inff();

typedef struct {
  const float *logits;
  size_t buckets;
  float last_bucket[BUCKET];  // padded with minus infinity
  float *peaks;               // of each bucket
  float peak;
  float coldness;  // from a logit to a power of two
  float min_p;
  float floor;  // only the logits above it are candidates
} Row;

INLINE const float *bucket_of(const Row *row, size_t bucket) {
  return bucket + 1 < row->buckets ? row->logits + bucket * BUCKET : row->last_bucket;
}

// The weight of the peak is exactly 1, and of minus infinity exactly 0. The error is 3e-6 of a
// weight, which no draw can show, and this takes half the time of exponential().
INLINE Floats weights_of(const Row *row, Floats logits, float peak) {
  const float to_exponent = 0x1.8p23f + 127;  // rounds to an integer, biased, in the lowest bits
  const float terms[] = {0.0559064267f, 0.240240986f, 0.693124193f, 1};
  Floats power = larger((logits - peak) * row->coldness, -127);
  Floats whole = power + to_exponent, rest = power - (whole - to_exponent), series = 0.00958285314f;
  UNROLLED for (int i = 0; i < 4; i++) series = fused_multiply_add(series, rest, terms[i]);
  return series * BITS_AS(Floats, BITS_AS(Bits, whole) << 23);
}

// False if there is a NaN, or the highest logit is infinite. `weights`, if given, gets the weight
// of each bucket beside its own peak: the arithmetic is then done while memory is awaited.
INLINE bool find_peaks(Row *row, float *restrict weights) {
  Ints has_nan = 0;
  float highest = -INFINITE;
  for (size_t bucket = 0; bucket < row->buckets; bucket++) {
    const float *logits = bucket_of(row, bucket);
    Floats peaks = -INFINITE, sum = 0;
    for (size_t i = 0; i < BUCKET; i += 2 * LANES) {
      __builtin_prefetch(logits + i + 4 * BUCKET);
      __builtin_prefetch(logits + i + 4 * BUCKET + LANES);
      Floats a = load(logits + i), b = load(logits + i + LANES);
      has_nan |= (a != a) | (b != b);
      peaks = larger(larger(a, b), peaks);
    }
    float peak = row->peaks[bucket] = max_lane(peaks);
    if (peak > highest) highest = peak;
    if (!weights) continue;
    for (size_t i = 0; i < BUCKET; i += LANES) sum += weights_of(row, load(logits + i), peak);
    weights[bucket] = sum_lanes(sum);
  }
  row->peak = highest;
  return !__builtin_reduce_or(has_nan) && __builtin_isfinite(highest);
}

// Makes the weights from find_peaks relative to the row's peak, and returns their sum.
static double rebase(const Row *row, float *weights) {
  double total = 0;
  for (size_t i = 0; i < row->buckets; i += LANES) {
    size_t left = row->buckets - i;
    Floats scales = weights_of(row, load_up_to(row->peaks + i, left), row->peak);
    Floats rebased = LANE_NUMBERS < (int32_t)left ? load_up_to(weights + i, left) * scales : 0;
    store_up_to(weights + i, rebased, left);
    total += sum_lanes(rebased);
  }
  return total;
}

static int32_t likeliest(const Row *row) {
  size_t bucket = 0;
  while (row->peaks[bucket] != row->peak) bucket++;
  size_t token = bucket * BUCKET;
  while (row->logits[token] != row->peak) token++;
  return token;
}

// It stops counting once it is past `enough`.
static size_t count_above(const Row *row, float floor, size_t enough) {
  size_t count = 0;
  for (size_t bucket = 0; bucket < row->buckets && count <= enough; bucket++) {
    if (row->peaks[bucket] <= floor) continue;
    const float *logits = bucket_of(row, bucket);
    Ints above = 0;
    for (size_t i = 0; i < BUCKET; i += LANES) above -= load(logits + i) > floor;
    count += __builtin_reduce_add(above);
  }
  return count;
}

// Turns a float's bits into an integer of the same order, and back.
INLINE int32_t in_order(int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }

// Bisects for a floor that `k` logits are above, or more if they tie with the last.
static float floor_of_top(const Row *row, size_t k) {
  int64_t low = in_order(BITS_AS(int32_t, -INFINITE)), high = in_order(BITS_AS(int32_t, row->peak));
  while (high - low > 1) {
    int64_t middle = (low + high) / 2;
    size_t count = count_above(row, BITS_AS(float, in_order(middle)), k);
    if (count >= k) low = middle;
    if (count <= k) high = middle;
  }
  return BITS_AS(float, in_order(low));
}

INLINE Floats candidate_weights(const Row *row, Floats logits) {
  Floats weights = weights_of(row, logits, row->peak);
  return ((logits > row->floor) & (weights >= row->min_p)) ? weights : 0;
}

// Fills in the candidates' weight in each bucket, and returns the sum.
static double weigh_buckets(const Row *row, float *restrict weights) {
  double total = 0;
  for (size_t bucket = 0; bucket < row->buckets; bucket++) {
    weights[bucket] = 0;
    if (row->peaks[bucket] <= row->floor) continue;
    const float *logits = bucket_of(row, bucket);
    Floats sum = 0;
    for (size_t i = 0; i < BUCKET; i += LANES) sum += candidate_weights(row, load(logits + i));
    total += weights[bucket] = sum_lanes(sum);
  }
  return total;
}

// The index at which the running sum reaches `*target`, which becomes what is left of it there.
// Whatever the rounding, a weight of zero is never picked.
static size_t pick(const float *weights, size_t count, double *target) {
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

// A draw stands if the heavier tokens hold less than `top_p`. Otherwise all of the nucleus is among
// those, and the next draw is from them alone.
static int32_t draw_from_nucleus(Row *row, const aot_draw *draw, float *of_buckets, double total) {
  float of_tokens[BUCKET];
  double limit = draw->top_p * total;
  for (uint64_t attempt = 0;; attempt++) {
    double target = uniform(draw, attempt) * total;
    size_t bucket = pick(of_buckets, row->buckets, &target);
    const float *logits = bucket_of(row, bucket);
    for (size_t i = 0; i < BUCKET; i += LANES)
      store(of_tokens + i, candidate_weights(row, load(logits + i)));
    size_t token = bucket * BUCKET + pick(of_tokens, BUCKET, &target);
    if (draw->top_p >= 1 || row->logits[token] == row->peak) return token;
    row->floor = row->logits[token];
    if ((total = weigh_buckets(row, of_buckets)) < limit) return token;
  }
}

static int32_t draw_token(Row *row, const aot_draw *draw) {
  if (draw->temperature == 0) return find_peaks(row, NULL) ? likeliest(row) : NO_TOKEN;
  row->coldness = LOG2_E / draw->temperature;
  float weights[row->buckets];
  if (!draw->top_k && !draw->min_p) {
    if (!find_peaks(row, weights)) return NO_TOKEN;
    return draw_from_nucleus(row, draw, weights, rebase(row, weights));
  }
  if (!find_peaks(row, NULL)) return NO_TOKEN;
  if (draw->top_k) row->floor = floor_of_top(row, draw->top_k);
  return draw_from_nucleus(row, draw, weights, weigh_buckets(row, weights));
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
  float peaks[buckets];
  Row row = {
      .logits = (const float *)sampling->logits.data + draw->row * width,
      .buckets = buckets,
      .peaks = peaks,
      .min_p = draw->min_p,
      .floor = -INFINITE,
  };
  for (size_t i = 0, token = (buckets - 1) * BUCKET; i < BUCKET; i++, token++)
    row.last_bucket[i] = token < width ? row.logits[token] : -INFINITE;

  sampling->tokens[index] = draw_token(&row, draw);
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
