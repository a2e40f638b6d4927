#include "pooling/batch.h"

#include <math.h>

#include "pooling/encoder.h"
#include "prompt/prompt.h"

// An encoder's step takes texts in order up to this many tokens, or one longer text.
enum { ENCODER_STEP_TOKENS = 512 };

typedef struct {
  Sequence sequence;
  Tokens types;
  size_t pooled_from;
} PoolingInput;

typedef struct {
  aotpack_model *model;
  const PoolingInputs *inputs;
  size_t finished;  // the index of the input whose result comes next
  float *result;
  EncoderBatch batch;
  LIST(Span) batched;  // each text's pooled positions
  double *sums;
  float *pooled, *logits;
} Pool;

static aotpack_status blame(const Pool *pool, size_t index, aotpack_status status,
                            const char *reason, aotpack_error *error) {
  if (!pool->inputs->name) return fail(error, status, "%s", reason);
  return fail(error, status, "%s %zu: %s", pool->inputs->name, index, reason);
}

static aotpack_status read_pair(const aotpack_model *model, const char *query, const char *document,
                                PoolingInput *input, aotpack_error *error) {
  const char *prefix = model->pooler.default_prompt ? model->pooler.default_prompt : "";
  PromptText texts[2] = {};
  append_markup(&texts[0], prefix, strlen(prefix));
  append_markup(&texts[0], query, strlen(query));
  append_markup(&texts[1], document, strlen(document));
  Tokens ids = {};
  aotpack_status status = ran_out_of_memory(&texts[0]) || ran_out_of_memory(&texts[1])
                              ? out_of_memory(error)
                              : encode_pair(&model->tokenizer, texts, &ids, &input->types, error);
  // token_ids is never NULL, so that an empty pair is refused as empty and not as missing.
  aotpack_prompt prompt = {sizeof prompt, .token_ids = ids.items ? ids.items : &(int32_t){0},
                           .token_count = ids.count};
  if (status == AOTPACK_OK) status = read_prompt(model, &prompt, 0, &input->sequence, error);
  input->pooled_from = model->pooler.pooled_from;
  free_prompt_text(&texts[0]);
  free_prompt_text(&texts[1]);
  free(ids.items);
  return status;
}

static aotpack_status read_input(const aotpack_model *model, const PoolingInputs *inputs,
                                 size_t index, PoolingInput *input, aotpack_error *error) {
  aotpack_prompt text = {sizeof text, .text = inputs->texts ? inputs->texts[index] : NULL};
  if (inputs->texts && !text.text) return fail(error, AOTPACK_INVALID_ARGUMENT, "it is NULL");
  if (inputs->query) {
    TRY(read_pair(model, inputs->query, text.text, input, error));
  } else {
    const aotpack_prompt *prompt = inputs->prompts ? item_of(inputs->prompts, index) : &text;
    TRY(read_prompt(model, prompt, 0, &input->sequence, error));
    input->pooled_from = gets_default_prompt(model, prompt) ? model->pooler.pooled_from : 0;
  }
  if (input->sequence.tokens.count > input->pooled_from) return AOTPACK_OK;
  return fail(error, AOTPACK_INVALID_ARGUMENT,
              "the text has nothing to pool: with the default prompt it has %zu tokens, and this "
              "model leaves out the first %zu",
              input->sequence.tokens.count, input->pooled_from);
}

static Span pooled_positions(Pooling pooling, const PoolingInput *input) {
  size_t length = input->sequence.tokens.count;
  size_t first = pooling == LAST ? length - 1 : input->pooled_from;
  return (Span){first, pooling == CLS ? first + 1 : length};
}

// `rows` are those of the positions in `part`. A position's weight counts the prompt before it.
static void accumulate(Pool *pool, const float *rows, Span part, Span whole) {
  Pooling pooling = pool->model->pooler.pooling;
  size_t width = pool->model->description.body.output_width;
  if (part.start == whole.start)
    for (size_t i = 0; i < width; i++) pool->sums[i] = pooling == MAXIMUM ? -INFINITY : 0;
  for (size_t position = part.start; position < part.end; position++, rows += width) {
    double weight = pooling == WEIGHTED_MEAN ? position + 1 : 1;
    for (size_t i = 0; i < width; i++)
      if (pooling != MAXIMUM)
        pool->sums[i] += weight * rows[i];
      else if (rows[i] > pool->sums[i] || isnan(rows[i]))
        pool->sums[i] = rows[i];
  }
}

static double divisor(Pooling pooling, Span positions) {
  double length = positions.end - positions.start;
  switch (pooling) {
    case MEAN:
      return length;
    case MEAN_SQRT_LENGTH:
      return sqrt(length);
    case WEIGHTED_MEAN:
      return length * (positions.start + positions.end + 1) / 2;
    default:
      return 1;
  }
}

static bool are_finite(const float *values, size_t count) {
  for (size_t i = 0; i < count; i++)
    if (!isfinite(values[i])) return false;
  return true;
}

static aotpack_status finish(Pool *pool, Span positions, aotpack_error *error) {
  const Description *d = &pool->model->description;
  const Pooler *pooler = &pool->model->pooler;
  size_t width = d->body.output_width;
  double by = divisor(pooler->pooling, positions);
  for (size_t i = 0; i < width; i++) pool->pooled[i] = pool->sums[i] / by;
  float *logits = d->head.output_width ? pool->logits : pool->pooled;
  if (d->head.output_width) {
    aot_tensor inputs[INPUT_KINDS] = {[POOLED] = {pool->pooled, 1, width}};
    aot_tensor output = {logits, 1, pooler->whole_width};
    TRY(native_run(&pool->model->native, &d->head, inputs, output, 1, error));
  }
  if (!are_finite(pool->pooled, width) || !are_finite(logits, pooler->whole_width))
    return blame(pool, pool->finished, AOTPACK_FAILED,
                 "the model's output is not finite (NaN or infinity)", error);
  // As in sentence-transformers, the whole is normalized and then cut.
  activate(pooler->activation, logits, pooler->whole_width);
  memcpy(pool->result, logits, result_width(pooler) * sizeof *logits);
  pool->result += result_width(pooler);
  pool->finished++;
  return AOTPACK_OK;
}

static aotpack_status pool_decoder(Pool *pool, const Sequence *sequence, Span wanted,
                                   aotpack_error *error) {
  aotpack_model *model = pool->model;
  start_afresh(model, sequence->tokens.count);
  for (size_t start = 0, end; start < wanted.end; start = end) {
    end = min_size(sequence->tokens.count, start + PREFILL_CHUNK);
    Span part = {min_size(end, start > wanted.start ? start : wanted.start),
                 min_size(end, wanted.end)};
    TRY(step(model, sequence, end, part.start, part.end - part.start, error));
    accumulate(pool, (const float *)model->output.data, part, wanted);
  }
  return finish(pool, wanted, error);
}

static aotpack_status pool_batch(Pool *pool, aotpack_error *error) {
  if (pool->batched.failed) return out_of_memory(error);
  if (!pool->batched.count) return AOTPACK_OK;
  TRY(run_encoder(pool->model, &pool->batch, error));
  const float *rows = (const float *)pool->model->output.data;
  for (size_t i = 0; i < pool->batched.count; i++) {
    Span wanted = pool->batched.items[i];
    accumulate(pool, rows, wanted, wanted);
    rows += (wanted.end - wanted.start) * pool->model->description.body.output_width;
    TRY(finish(pool, wanted, error));
  }
  pool->batched.count = 0;
  return AOTPACK_OK;
}

static aotpack_status add_input(Pool *pool, size_t index, PoolingInput *input,
                                aotpack_error *error) {
  aotpack_error reason;
  aotpack_status status = read_input(pool->model, pool->inputs, index, input, &reason);
  if (status != AOTPACK_OK) return blame(pool, index, status, reason.message, error);
  Span wanted = pooled_positions(pool->model->pooler.pooling, input);
  if (!pool->model->description.is_encoder)
    return pool_decoder(pool, &input->sequence, wanted, error);
  if (pool->batch.token_ids.count + input->sequence.tokens.count > ENCODER_STEP_TOKENS)
    TRY(pool_batch(pool, error));
  add_to_encoder_batch(&pool->batch, &input->sequence.tokens, &input->types, wanted);
  APPEND(&pool->batched, wanted);
  return AOTPACK_OK;
}

aotpack_status pool_inputs(aotpack_model *model, const PoolingInputs *inputs, Span range,
                           float *results, aotpack_error *error) {
  size_t width = model->description.body.output_width;
  Pool pool = {.model = model,
               .inputs = inputs,
               .finished = range.start,
               .result = results,
               .sums = calloc(width, sizeof *pool.sums),
               .pooled = calloc(width, sizeof *pool.pooled),
               .logits = calloc(model->pooler.whole_width, sizeof *pool.logits)};
  aotpack_status status =
      pool.sums && pool.pooled && pool.logits ? AOTPACK_OK : out_of_memory(error);
  for (size_t index = range.start; status == AOTPACK_OK && index < range.end; index++) {
    PoolingInput input = {};
    status = add_input(&pool, index, &input, error);
    free_sequence(&input.sequence);
    free(input.types.items);
  }
  if (status == AOTPACK_OK) status = pool_batch(&pool, error);
  free_encoder_batch(&pool.batch);
  free(pool.batched.items);
  free(pool.sums);
  free(pool.pooled);
  free(pool.logits);
  return status;
}
