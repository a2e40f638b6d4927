// Pools a text's hidden rows, and passes the result through the model's head.
#include <math.h>

#include "prompt.h"

static void accumulate(Pooling pooling, double *sums, const float *row, size_t width,
                       size_t position, bool is_first) {
  double weight = pooling == WEIGHTED_MEAN ? position + 1 : 1;
  for (size_t i = 0; i < width; i++)
    if (pooling != MAXIMUM)
      sums[i] += weight * row[i];
    else if (is_first || row[i] > sums[i] || isnan(row[i]))
      sums[i] = row[i];
}

// A position's weight counts the prompt before it.
static double divisor(Pooling pooling, double start, double end) {
  double length = end - start;
  switch (pooling) {
    case MEAN:
      return length;
    case MEAN_SQRT_LENGTH:
      return sqrt(length);
    case WEIGHTED_MEAN:
      return length * (start + end + 1) / 2;
    default:
      return 1;
  }
}

static aotpack_status pool(aotpack_model *model, const Sequence *sequence, size_t pooled_from,
                           double *sums, float *pooled, aotpack_error *error) {
  const Description *d = &model->description;
  size_t length = sequence->tokens.count, width = d->body.output_width;
  if (length <= pooled_from)
    return fail(error, AOTPACK_INVALID_ARGUMENT,
                "the text has nothing to pool: with the default prompt it has %zu tokens, and this "
                "model leaves out the first %zu",
                length, pooled_from);
  size_t first_wanted = model->pooler.pooling == LAST ? length - 1 : pooled_from;
  size_t wanted_end = model->pooler.pooling == CLS ? first_wanted + 1 : length;
  start_afresh(model, length);
  for (size_t start = 0, end; start < wanted_end; start = end) {
    end = d->is_encoder ? length : min_size(length, start + PREFILL_CHUNK);
    size_t first = min_size(end, start > first_wanted ? start : first_wanted);
    size_t rows = min_size(end, wanted_end) - first;
    TRY(step(model, sequence, end, first, rows, error));
    for (size_t row = 0; row < rows; row++)
      accumulate(model->pooler.pooling, sums, (float *)model->output.data + row * width, width,
                 first + row, first + row == first_wanted);
  }
  for (size_t i = 0; i < width; i++)
    pooled[i] = sums[i] / divisor(model->pooler.pooling, pooled_from, length);
  return AOTPACK_OK;
}

// As in sentence-transformers, the whole is normalized and then cut.
static aotpack_status finish(aotpack_model *model, float *pooled, float *whole, float *embedding,
                             aotpack_error *error) {
  const Description *d = &model->description;
  size_t width = model->pooler.whole_width;
  if (d->head.output_width) {
    aot_tensor inputs[INPUT_KINDS] = {[POOLED] = {pooled, 1, d->body.output_width}};
    TRY(native_run(&model->native, &d->head, inputs, (aot_tensor){whole, 1, width}, 1, error));
  } else {
    memcpy(whole, pooled, width * sizeof *pooled);
  }
  double squares = 0;
  for (size_t i = 0; i < width; i++) squares += (double)whole[i] * whole[i];
  if (!isfinite(squares))
    return fail(error, AOTPACK_FAILED, "the model's output is not finite (NaN or infinity)");
  double norm = model->pooler.normalizes ? fmax(sqrt(squares), 1e-12) : 1;
  for (size_t i = 0; i < model->pooler.embedding_width; i++) embedding[i] = whole[i] / norm;
  return AOTPACK_OK;
}

static aotpack_status embed(aotpack_model *model, const aotpack_prompt *prompt, float *embedding,
                            size_t capacity, aotpack_error *error) {
  if (!model->description.pools)
    return fail(error, AOTPACK_UNSUPPORTED, "this model generates, and does not embed");
  if (!embedding || capacity < model->info.embedding_width)
    return fail(error, AOTPACK_INVALID_ARGUMENT, "embedding must have room for %zu floats",
                model->info.embedding_width);
  Sequence sequence = {};
  double *sums = calloc(model->description.body.output_width, sizeof *sums);
  float *pooled = calloc(model->description.body.output_width, sizeof *pooled);
  float *whole = calloc(model->pooler.whole_width, sizeof *whole);
  aotpack_status status = sums && pooled && whole ? AOTPACK_OK : out_of_memory(error);
  if (status == AOTPACK_OK) status = read_prompt(model, prompt, 0, &sequence, error);
  if (status == AOTPACK_OK) {
    size_t pooled_from = gets_default_prompt(model, prompt) ? model->pooler.pooled_from : 0;
    status = pool(model, &sequence, pooled_from, sums, pooled, error);
  }
  if (status == AOTPACK_OK) status = finish(model, pooled, whole, embedding, error);
  free_sequence(&sequence);
  free(sums);
  free(pooled);
  free(whole);
  return status;
}

aotpack_status aotpack_embed(aotpack_model *model, const aotpack_prompt *prompt, float *embedding,
                             size_t capacity, aotpack_error *error) {
  TRY(acquire(model, error));
  aotpack_status status = embed(model, prompt, embedding, capacity, error);
  model->busy = false;
  return status;
}
