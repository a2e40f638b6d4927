#include "generation/sampler.h"

static const float GREEDY_BELOW = 1e-5f, MAX_TEMPERATURE = 1e6f;
static const float MIN_REPETITION_PENALTY = 1e-6f, MAX_REPETITION_PENALTY = 1e6f;

typedef struct {
  uint32_t top_k;
  float temperature, top_p, min_p, repetition_penalty;
} DefaultsRecord;

static bool is_within(float value, float low, float high) { return value >= low && value <= high; }

static const char *fault_of(const Sampler *s) {
  if (!is_within(s->draw.temperature, 0, MAX_TEMPERATURE))
    return "temperature must be a number from 0 to 1e+06";
  if (!is_within(s->draw.top_p, 0, 1) || !is_within(s->draw.min_p, 0, 1))
    return "top_p and min_p must be numbers from 0 to 1";
  if (!is_within(s->repetition_penalty, MIN_REPETITION_PENALTY, MAX_REPETITION_PENALTY))
    return "repetition_penalty must be 0, or a number from 1e-06 to 1e+06";
  if (!is_within(s->presence_penalty, -2, 2) || !is_within(s->frequency_penalty, -2, 2))
    return "presence_penalty and frequency_penalty must be numbers from -2 to 2";
  return NULL;
}

static Sampler with_defaults(aotpack_sampling s, DefaultsRecord defaults) {
  return (Sampler){.draw = {.seed = s.seed,
                            .top_k = s.top_k ? s.top_k : defaults.top_k,
                            .temperature = s.temperature ? s.temperature : defaults.temperature,
                            .top_p = s.top_p ? s.top_p : defaults.top_p,
                            .min_p = s.min_p ? s.min_p : defaults.min_p},
                   .repetition_penalty =
                       s.repetition_penalty ? s.repetition_penalty : defaults.repetition_penalty,
                   .presence_penalty = s.presence_penalty,
                   .frequency_penalty = s.frequency_penalty};
}

aotpack_status start_sampler(Sampler *s, aotpack_sampling settings, const Description *d,
                             aotpack_error *error) {
  *s = with_defaults(settings, (DefaultsRecord){.top_p = 1, .repetition_penalty = 1});
  if (fault_of(s)) return fail(error, AOTPACK_INVALID_ARGUMENT, "%s", fault_of(s));
  if (settings.model_defaults) {
    const DefaultsRecord *own = find_record(d->sections, "chat.sampling", sizeof *own);
    if (!own)
      return fail(error, AOTPACK_UNSUPPORTED,
                  "this folder is from an aotpack that left the model's sampling defaults out of "
                  "it. Build the package again, and unpack it.");
    *s = with_defaults(settings, *own);
    if (fault_of(s)) return malformed(d, "its sampling defaults are out of range", error);
  }
  if (s->draw.temperature < GREEDY_BELOW) s->draw.temperature = 0;
  s->vocab_size = d->model->vocab_size;
  if (s->repetition_penalty == 1 && !s->presence_penalty && !s->frequency_penalty)
    return AOTPACK_OK;
  s->counts = calloc(s->vocab_size, sizeof *s->counts);
  return s->counts ? AOTPACK_OK : out_of_memory(error);
}

static void see(Sampler *s, int32_t token) {
  if (s->counts[token]) return;
  s->counts[token] = 1;
  APPEND(&s->seen, token);
}

aotpack_status record_prompt(Sampler *s, const Tokens *prompt, aotpack_error *error) {
  for (size_t i = 0; s->counts && i < prompt->count; i++) see(s, prompt->items[i]);
  return s->seen.failed ? out_of_memory(error) : AOTPACK_OK;
}

// The repetition penalty counts the prompt too, and the other two only the answer.
static float penalized(const Sampler *s, float logit, uint32_t count) {
  logit = logit > 0 ? logit / s->repetition_penalty : logit * s->repetition_penalty;
  return count ? logit - ((double)s->frequency_penalty * count + s->presence_penalty) : logit;
}

aotpack_status sample_token(Sampler *s, Native *native, float *logits, int32_t *token,
                            aotpack_error *error) {
  for (size_t i = 0; i < s->seen.count; i++) {
    int32_t seen = s->seen.items[i];
    logits[seen] = penalized(s, logits[seen], s->counts[seen] - 1);
  }
  TRY(native_sample(native, (aot_tensor){logits, 1, s->vocab_size}, s->draw, token, error));
  s->draw.position++;
  if (!s->counts) return AOTPACK_OK;
  see(s, *token);
  s->counts[*token]++;
  return s->seen.failed ? out_of_memory(error) : AOTPACK_OK;
}

void free_sampler(Sampler *s) {
  free(s->seen.items);
  free(s->counts);
}
