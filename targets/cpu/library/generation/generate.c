// The generation loop: prefill, then decode until an end token, a stop string, a limit or a
// cancellation.
#include "generation/sampler.h"
#include "generation/stop_strings.h"
#include "prompt/prompt.h"
#include "tokenizer/detokenizer.h"

typedef struct {
  aotpack_model *model;
  Sequence sequence;  // the prompt, and the answer so far
  aotpack_sampling sampling;
  Sampler sampler;
  Detokenizer detokenizer;
  StopStrings stops;
} Generation;

static aotpack_status read_sampling(Generation *g, const aotpack_sampling *given,
                                    aotpack_error *error) {
  aotpack_sampling *s = &g->sampling;
  TRY(read_struct(given, s, offsetof(aotpack_sampling, repetition_penalty), sizeof *s, "sampling",
                  error));
  TRY(start_sampler(&g->sampler, *s, &g->model->description, error));
  if (s->stop_count && !g->model->info.takes_text)
    return fail(error, AOTPACK_UNSUPPORTED,
                "stop strings need text, and this model's answers are token ids only");
  return read_stop_strings(&g->stops, s->stop, s->stop_count, error);
}

static bool is_end_token(const Description *d, int32_t token) {
  for (size_t i = 0; i < d->end_tokens.count; i++)
    if (d->end_tokens.items[i] == token) return true;
  return false;
}

static aotpack_status append_token(Generation *g, aotpack_error *error) {
  aotpack_model *model = g->model;
  TRY(compute_logits(model, &g->sequence, error));
  int32_t token;
  float *logits = (float *)model->output.data;
  TRY(sample_token(&g->sampler, &model->native, logits, &token, error));
  APPEND(&g->sequence.tokens, token);
  return g->sequence.tokens.failed ? out_of_memory(error) : AOTPACK_OK;
}

static aotpack_status stream(Generation *g, aotpack_callback *callback, void *context,
                             aotpack_error *error) {
  aotpack_model *model = g->model;
  const aotpack_sampling *settings = &g->sampling;
  size_t limit = model->info.max_model_len;
  if (settings->max_tokens)
    limit = min_size(limit, g->sequence.tokens.count + settings->max_tokens);
  uint32_t cached_tokens = reuse_prefix(model, &g->sequence);
  follow_prompt(&g->detokenizer, &model->tokenizer,
                g->sequence.tokens.items[g->sequence.tokens.count - 1]);
  for (;;) {
    TRY(append_token(g, error));
    int32_t id = g->sequence.tokens.items[g->sequence.tokens.count - 1];
    bool stops = !settings->ignore_eos && is_end_token(&model->description, id);
    aotpack_finish finish = stops                               ? AOTPACK_FINISH_STOP
                            : g->sequence.tokens.count == limit ? AOTPACK_FINISH_LENGTH
                                                                : AOTPACK_FINISH_NONE;
    const Bytes *decoded = &g->detokenizer.text, *text = &g->stops.passed;
    if (!detokenize(&g->detokenizer, &model->tokenizer, stops ? -1 : id, finish) ||
        !push_text(&g->stops, decoded->items, decoded->count - 1, finish))
      return out_of_memory(error);
    if (g->stops.found) finish = AOTPACK_FINISH_STOP;
    aotpack_token token = {.size = sizeof token,
                           .id = id,
                           .text = (const char *)text->items,
                           .text_bytes = text->count - 1,
                           .finish = finish,
                           .cached_tokens = cached_tokens};
    if (callback(&token, context)) return fail(error, AOTPACK_CANCELLED, "the callback cancelled");
    if (finish) return AOTPACK_OK;
  }
}

static aotpack_status generate(Generation *g, const aotpack_prompt *prompt,
                               const aotpack_sampling *sampling, aotpack_callback *callback,
                               void *context, aotpack_error *error) {
  if (g->model->description.pools)
    return fail(error, AOTPACK_UNSUPPORTED, "this model %s, and does not generate",
                task_of(&g->model->pooler));
  if (!callback) return fail(error, AOTPACK_INVALID_ARGUMENT, "callback must not be NULL");
  TRY(read_sampling(g, sampling, error));
  TRY(read_prompt(g->model, prompt, 1, &g->sequence, error));
  TRY(record_prompt(&g->sampler, &g->sequence.tokens, error));
  aotpack_status status = stream(g, callback, context, error);
  if (status == AOTPACK_FAILED) start_afresh(g->model, 0);  // the cause may be in the cache
  return status;
}

aotpack_status aotpack_generate(aotpack_model *model, const aotpack_prompt *prompt,
                                const aotpack_sampling *sampling, aotpack_callback *callback,
                                void *context, aotpack_error *error) {
  TRY(acquire(model, error));
  Generation generation = {.model = model};
  aotpack_status status = generate(&generation, prompt, sampling, callback, context, error);
  free_sequence(&generation.sequence);
  free_sampler(&generation.sampler);
  free_stop_strings(&generation.stops);
  free_detokenizer(&generation.detokenizer);
  model->busy = false;
  return status;
}
