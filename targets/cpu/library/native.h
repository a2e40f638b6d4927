// The model's compiled programs, called through abi.h just as the Python runtime calls them.
#pragma once

#include "abi.h"
#include "code.h"

typedef struct {
  int (*should_cancel)(void *context);  // or NULL
  void *context;
} Cancellation;

typedef struct {
  Code *code;
  const VariantRecord *variant;
  __typeof__(aot_host_has) *host_has;
  __typeof__(aot_open) *open;
  __typeof__(aot_workspace_bytes) *workspace_bytes;
  __typeof__(aot_run) *run;
  __typeof__(aot_run_with_pauses) *run_with_pauses;  // NULL in the first release's code
  __typeof__(aot_sample) *sample;
  __typeof__(aot_close) *close;
  aot_session *session;
  WatchedFile weights;
  Mapping workspace;
  Cancellation cancellation;
} Native;

// Loads the variant that is named, or if NULL the fastest that this CPU runs. `weights` are mapped
// already.
aotpack_status native_open(Native *native, const Description *description, const char *variant,
                           uint32_t threads, aotpack_error *error);

void native_close(Native *native);
