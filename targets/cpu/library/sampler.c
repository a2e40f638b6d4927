#include "sampler.h"

#include <math.h>
#include <string.h>

static const float GREEDY_BELOW = 1e-5f;  // a temperature

aotpack_status start_sampler(Sampler *sampler, const aotpack_sampling *given,
                             aotpack_error *error) {
  aotpack_sampling *settings = &sampler->settings;
  TRY(read_struct(given, settings, sizeof *settings, "sampling", error));
  if (!(settings->temperature >= 0) || isinf(settings->temperature))
    return fail(error, AOTPACK_INVALID_ARGUMENT,
                "temperature must be a finite number of 0 or more");
  if (!(settings->top_p >= 0 && settings->top_p <= 1))
    return fail(error, AOTPACK_INVALID_ARGUMENT, "top_p must be a number from 0 to 1");
  if (settings->top_p == 0) settings->top_p = 1;
  sampler->random = settings->seed;
  return AOTPACK_OK;
}

// SplitMix64, as a number from 0 up to but not 1.
static double next_random(uint64_t *state) {
  uint64_t bits = *state += 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return ((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

// Likeliest first, and ties by id. The bits of floats that are not negative sort as they do.
static void rank(Heap *ranking, const float *logits, size_t count, float peak) {
  ranking->count = 0;
  for (size_t i = 0; i < count; i++) {
    float gap = fabsf(peak - logits[i]);
    uint32_t bits;
    memcpy(&bits, &gap, sizeof bits);
    heap_push(ranking, (uint64_t)bits << 32 | i);
  }
}

// Fills `likeliest` by top-k and then top-p, and returns its weight. No more is sorted than that.
static double keep_likeliest(Sampler *sampler, const float *weights, double total) {
  Heap *ranking = &sampler->ranking;
  Tokens *kept = &sampler->likeliest;
  kept->count = 0;
  if (sampler->settings.top_k) {
    for (total = 0; ranking->count && kept->count < sampler->settings.top_k; kept->count++)
      total += weights[kept->items[kept->count] = (uint32_t)heap_pop(ranking)];
    ranking->count = 0;
  }
  double weight = 0;
  size_t count = 0;
  for (; weight < sampler->settings.top_p * total; count++) {
    if (ranking->count) kept->items[kept->count++] = (uint32_t)heap_pop(ranking);
    if (count == kept->count) break;
    weight += weights[kept->items[count]];
  }
  kept->count = count;
  return weight;
}

static aotpack_status draw(Sampler *sampler, float *logits, size_t count, int32_t *token,
                           aotpack_error *error) {
  const aotpack_sampling *settings = &sampler->settings;
  float peak = logits[*token], *weights = logits;
  bool is_limited = settings->top_k || settings->top_p < 1;
  if (is_limited) {
    if (!MAKE_ROOM(&sampler->ranking, count) || !MAKE_ROOM(&sampler->likeliest, count))
      return out_of_memory(error);
    rank(&sampler->ranking, logits, count, peak);
  }
  double total = 0;
  for (size_t i = 0; i < count; i++)
    total += weights[i] = expf((logits[i] - peak) / settings->temperature);
  if (is_limited) {
    total = keep_likeliest(sampler, weights, total);
    count = sampler->likeliest.count;
  }
  double point = next_random(&sampler->random) * total, weight = 0;
  for (size_t i = 0; i < count && weight <= point; i++) {
    *token = is_limited ? sampler->likeliest.items[i] : (int32_t)i;
    weight += weights[*token];
  }
  return AOTPACK_OK;
}

aotpack_status sample(Sampler *sampler, float *logits, size_t count, int32_t *token,
                      aotpack_error *error) {
  size_t best = 0;
  for (size_t i = 1; i < count; i++)
    if (logits[i] > logits[best] || isnan(logits[i])) best = i;
  if (!isfinite(logits[best]))
    return fail(error, AOTPACK_FAILED, "the model's logits are not finite (NaN or infinity)");
  *token = best;
  if (sampler->settings.temperature < GREEDY_BELOW) return AOTPACK_OK;
  return draw(sampler, logits, count, token, error);
}

void free_sampler(Sampler *sampler) {
  free(sampler->ranking.items);
  free(sampler->likeliest.items);
}
