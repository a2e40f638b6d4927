// Calls the model's compiled programs, and lets the app cancel them.
#pragma once

#include "native.h"

// `tensors` are the program's inputs and then its outputs, none with more than `tallest` rows.
// It asks should_cancel only once the program has begun, so ask before it too.
aotpack_status call_program(Native *native, uint32_t program, const aot_tensor *tensors,
                            size_t count, size_t tallest, aotpack_error *error);

// The same for a decoder, an encoder or a head. `inputs` is indexed by kind.
aotpack_status native_run(Native *native, const Program *program,
                          const aot_tensor inputs[INPUT_KINDS], aot_tensor output, size_t tallest,
                          aotpack_error *error);

aotpack_status native_sample(Native *native, aot_tensor logits, aot_draw draw, int32_t *token,
                             aotpack_error *error);

// Fails if the app's should_cancel says so.
aotpack_status check_cancellation(Native *native, aotpack_error *error);
