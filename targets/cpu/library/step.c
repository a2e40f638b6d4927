// Makes a program's inputs for a batch of one sequence, whose blocks lie in order in the cache.
#include "model.h"

// Bump-allocates a matrix from the input buffer.
static aot_tensor take(int32_t **space, size_t rows, size_t columns) {
  aot_tensor tensor = {*space, rows, columns};
  *space += rows * columns;
  return tensor;
}

static aot_tensor arange(aot_tensor tensor, size_t first) {
  for (int64_t i = 0; i < tensor.rows * tensor.columns; i++)
    ((int32_t *)tensor.data)[i] = first + i;
  return tensor;
}

// LongRoPE has a short and a long axis, and leaves one at 0. M-RoPE's axes are equal for text.
static aot_tensor positions(const aotpack_model *model, aot_tensor tensor, size_t first) {
  bool switches = model->description.model->long_context_after;
  for (int64_t row = 0; row < tensor.rows; row++)
    for (int64_t axis = 0; axis < tensor.columns; axis++)
      if (!switches || axis == model->conversation.long_rope)
        ((int32_t *)tensor.data)[row * tensor.columns + axis] = first + row;
  return tensor;
}

// The groups take turns, so that a short conversation touches only the start of the cache. A window
// keeps its old blocks here, since the next prompt may go back to any of them.
static aot_tensor block_tables(aot_tensor tensor) {
  for (int64_t group = 0; group < tensor.rows; group++)
    for (int64_t block = 0; block < tensor.columns; block++)
      ((int32_t *)tensor.data)[group * tensor.columns + block] = block * tensor.rows + group;
  return tensor;
}

static aotpack_status reserve_context(aotpack_model *model, size_t tokens, aotpack_error *error) {
  size_t state_bytes = model->description.model->state_bytes;
  if (!reserve(&model->cache, model->info.cache_bytes - state_bytes) ||
      !reserve(&model->state, state_bytes))
    return fail(error, AOTPACK_OUT_OF_MEMORY,
                "there is no room for a cache of %zu bytes; lower max_model_len",
                model->info.cache_bytes);
  return MAKE_ROOM(&model->conversation.cached, tokens) ? AOTPACK_OK : out_of_memory(error);
}

aotpack_status step(aotpack_model *model, const Sequence *sequence, size_t end, size_t first_wanted,
                    size_t rows, aotpack_error *error) {
  const ModelRecord *sizes = model->description.model;
  const Program *program = &model->description.body;
  size_t start = model->conversation.cached.count, count = end - start,
         blocks = blocks_for(model, end);
  size_t axes = program->widths[POSITIONS], features = program->widths[IMAGE_FEATURES];
  size_t groups = program->cache_groups, all_blocks = groups * blocks;
  size_t input_bytes = (count + features + count * axes + rows + all_blocks + 3) * sizeof(int32_t);
  TRY(reserve_context(model, end, error));
  if (!reserve(&model->inputs, input_bytes) ||
      !reserve(&model->output, rows * program->output_width * sizeof(float)))
    return out_of_memory(error);

  int32_t *space = memset(model->inputs.data, 0, input_bytes);
  aot_tensor zeros = take(&space, count, 1), bounds = take(&space, 2, 1);
  ((int32_t *)bounds.data)[1] = count;
  aot_tensor inputs[INPUT_KINDS] = {
      [TOKEN_IDS] = {sequence->tokens.items + start, count, 1},
      [TOKEN_TYPES] = zeros,
      [QUERY_STARTS] = bounds,
      [CU_SEQLENS] = bounds,
      [CACHE] = {model->cache.data, all_blocks, sizes->block_bytes},
      [STATE_SLOTS] = {zeros.data, 1, 1},
      [STATE] = {model->state.data, 1, sizes->state_bytes},
      [IMAGE_ROWS] = zeros,
      [LOOKAHEAD] = zeros,
  };
  inputs[POSITIONS] = positions(model, take(&space, count, axes), start);
  inputs[OUTPUT_ROWS] = arange(take(&space, rows, 1), first_wanted - start);
  inputs[CONTEXT_LENGTHS] = arange(take(&space, 1, 1), end);
  inputs[BLOCK_TABLE] = block_tables(take(&space, groups, blocks));
  inputs[IMAGE_FEATURES] = take(&space, 1, features);
  aot_tensor output = {model->output.data, rows, program->output_width};
  TRY(native_run(&model->native, program, inputs, output, count, error));

  memcpy(model->conversation.cached.items + start, sequence->tokens.items + start,
         count * sizeof(int32_t));
  model->conversation.cached.count = end;
  return AOTPACK_OK;
}
