#include "pooling/encoder.h"

void add_to_encoder_batch(EncoderBatch *b, const Tokens *tokens, const Tokens *types, Span wanted) {
  size_t start = b->token_ids.count;
  for (size_t i = 0; i < tokens->count; i++) {
    APPEND(&b->token_ids, tokens->items[i]);
    APPEND(&b->token_types, i < types->count ? types->items[i] : 0);
    APPEND(&b->positions, i);
  }
  for (size_t i = wanted.start; i < wanted.end; i++) APPEND(&b->output_rows, start + i);
  if (!b->cu_seqlens.count) APPEND(&b->cu_seqlens, 0);
  APPEND(&b->cu_seqlens, start + tokens->count);
}

aotpack_status run_encoder(aotpack_model *model, EncoderBatch *b, aotpack_error *error) {
  TRY(check_cancellation(&model->native, error));
  const Program *program = &model->description.body;
  Tokens *columns[INPUT_KINDS] = {
      [TOKEN_IDS] = &b->token_ids,     [TOKEN_TYPES] = &b->token_types, [POSITIONS] = &b->positions,
      [OUTPUT_ROWS] = &b->output_rows, [CU_SEQLENS] = &b->cu_seqlens,
  };
  aot_tensor inputs[INPUT_KINDS] = {};
  for (Input kind = 0; kind < INPUT_KINDS; kind++) {
    if (!columns[kind]) continue;
    if (columns[kind]->failed) return out_of_memory(error);
    inputs[kind] = (aot_tensor){columns[kind]->items, columns[kind]->count, 1};
    columns[kind]->count = 0;
  }
  size_t rows = inputs[OUTPUT_ROWS].rows;
  if (!reserve(&model->output, rows * program->output_width * sizeof(float)))
    return out_of_memory(error);
  aot_tensor output = {model->output.data, rows, program->output_width};
  // If each text is one token, cu_seqlens has the most rows.
  return native_run(&model->native, program, inputs, output, inputs[TOKEN_IDS].rows + 1, error);
}

void free_encoder_batch(EncoderBatch *b) {
  free(b->token_ids.items);
  free(b->token_types.items);
  free(b->positions.items);
  free(b->output_rows.items);
  free(b->cu_seqlens.items);
}
