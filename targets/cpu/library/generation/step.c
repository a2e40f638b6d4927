// Makes a decoder's inputs for a batch of one sequence, whose blocks lie in order in the cache.
#include "model.h"
#include "vision/tower.h"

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

// M-RoPE's axes are time, row and column, and are equal for text.
static size_t mrope_position(const MediaPieces *pieces, size_t token, size_t axis) {
  const MediaPiece *piece = piece_up_to(pieces, token);
  if (!piece) return token;
  if (token >= piece->end) return piece->following + token - piece->end;
  size_t cell = token - piece->start, across = piece->grid.width;
  return piece->origin + (axis == 0 ? piece->time : axis == 1 ? cell / across : cell % across);
}

// LongRoPE has a short and a long axis, and leaves one at 0.
static size_t position_of(const aotpack_model *model, size_t token, size_t axis, size_t axes) {
  if (model->description.model->long_context_after)
    return axis == model->conversation.long_rope ? token : 0;
  return axes > 1 ? mrope_position(&model->conversation.pieces, token, axis) : token;
}

static aot_tensor positions(const aotpack_model *model, aot_tensor tensor, size_t first) {
  int32_t *position = tensor.data;
  for (int64_t row = 0; row < tensor.rows; row++)
    for (int64_t axis = 0; axis < tensor.columns; axis++)
      *position++ = position_of(model, first + row, axis, tensor.columns);
  return tensor;
}

// The step's features follow a row of zeros, which the tokens of text take.
static void add_features(const aotpack_model *model, size_t start, size_t end, aot_tensor *inputs) {
  aot_tensor *features = &inputs[IMAGE_FEATURES];
  for (size_t token = start; token < end; token++) {
    const MediaPiece *piece = piece_up_to(&model->conversation.pieces, token);
    if (!piece || token >= piece->end) continue;
    ((int32_t *)inputs[LOOKAHEAD].data)[token - start] = piece->end - 1 - token;
    size_t cell = token - piece->start, column = cell % piece->grid.width;
    if (column >= piece->filled_across) continue;
    copy_features(&model->vision, piece, cell / piece->grid.width * piece->filled_across + column,
                  (float *)features->data + features->rows * features->columns);
    ((int32_t *)inputs[IMAGE_ROWS].data)[token - start] = features->rows++;
  }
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
  size_t blocks = model->description.body.cache_groups * blocks_for(model, tokens);
  size_t needed = blocks * model->description.model->block_bytes;
  if (!reserve_prefix(&model->cache, model->info.cache_bytes - state_bytes, needed) ||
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
  Tokens *cached = &model->conversation.cached;
  size_t start = cached->count, count = end - start, blocks = blocks_for(model, end);
  size_t axes = program->widths[POSITIONS], features = program->widths[IMAGE_FEATURES];
  size_t groups = program->cache_groups, all_blocks = groups * blocks;
  size_t zeroed_bytes = (count * (2 + axes) + rows + all_blocks + 4 + features) * sizeof(int32_t);
  size_t feature_bytes = model->conversation.pieces.count ? count * features * sizeof(float) : 0;
  TRY(check_cancellation(&model->native, error));
  TRY(reserve_context(model, end, error));
  if (!reserve(&model->inputs, zeroed_bytes + feature_bytes) ||
      !reserve(&model->output, rows * program->output_width * sizeof(float)))
    return out_of_memory(error);

  int32_t *space = memset(model->inputs.data, 0, zeroed_bytes);
  aot_tensor bounds = take(&space, 2, 1);
  ((int32_t *)bounds.data)[1] = count;
  aot_tensor inputs[INPUT_KINDS] = {
      [TOKEN_IDS] = {sequence->tokens.items + start, count, 1},
      [QUERY_STARTS] = bounds,
      [CACHE] = {model->cache.data, all_blocks, sizes->block_bytes},
      [STATE] = {model->state.data, 1, sizes->state_bytes},
  };
  inputs[STATE_SLOTS] = take(&space, 1, 1);
  inputs[POSITIONS] = positions(model, take(&space, count, axes), start);
  inputs[OUTPUT_ROWS] = arange(take(&space, rows, 1), first_wanted - start);
  inputs[CONTEXT_LENGTHS] = arange(take(&space, 1, 1), end);
  inputs[BLOCK_TABLE] = block_tables(take(&space, groups, blocks));
  inputs[IMAGE_ROWS] = take(&space, count, 1);
  inputs[LOOKAHEAD] = take(&space, count, 1);
  inputs[IMAGE_FEATURES] = take(&space, 1, features);  // last, since it grows
  add_features(model, start, end, inputs);
  aot_tensor output = {model->output.data, rows, program->output_width};
  // The features may have one more row than there are tokens.
  size_t tallest = count + (inputs[IMAGE_FEATURES].rows > 1);
  aotpack_status status = native_run(&model->native, program, inputs, output, tallest, error);
  if (status == AOTPACK_OK) {
    memcpy(cached->items + start, sequence->tokens.items + start, count * sizeof(int32_t));
    cached->count = end;
  } else if (sizes->state_bytes) {
    cached->count = 0;  // the state may be half-way through the step
  }
  return status;
}
