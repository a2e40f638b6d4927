// Runs an encoder on several whole texts in one step.
#pragma once

#include "model.h"

// The program's inputs, with the texts end to end.
typedef struct {
  Tokens token_ids, token_types, positions, output_rows, cu_seqlens;
} EncoderBatch;

// `types` is empty unless the text is a pair. The step will give the rows in `wanted`.
void add_to_encoder_batch(EncoderBatch *batch, const Tokens *tokens, const Tokens *types,
                          Span wanted);

// Leaves the wanted rows in the handle's `output`, and the batch empty.
aotpack_status run_encoder(aotpack_model *model, EncoderBatch *batch, aotpack_error *error);

void free_encoder_batch(EncoderBatch *batch);
