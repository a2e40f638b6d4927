// The model's compiled programs, called through abi.h just as the Python runtime calls them.
#pragma once

#include "abi.h"
#include "description.h"

typedef struct {
  void *library;
  const VariantRecord *variant;
  __typeof__(aot_host_has) *host_has;
  __typeof__(aot_open) *open;
  __typeof__(aot_workspace_bytes) *workspace_bytes;
  __typeof__(aot_run) *run;
  __typeof__(aot_sample) *sample;
  __typeof__(aot_close) *close;
  aot_session *session;
  WatchedFile weights;
  Mapping workspace;
} Native;

// Loads the variant that is named, or if NULL the fastest that this CPU runs.
aotpack_status native_open(Native *native, const Description *description, const char *variant,
                           uint32_t threads, aotpack_error *error);

// `inputs` is indexed by kind. No value in the program has more than `tallest` rows.
aotpack_status native_run(Native *native, const Program *program,
                          const aot_tensor inputs[INPUT_KINDS], aot_tensor output, size_t tallest,
                          aotpack_error *error);

aotpack_status native_sample(Native *native, aot_tensor logits, aot_draw draw, int32_t *token,
                             aotpack_error *error);

void native_close(Native *native);
