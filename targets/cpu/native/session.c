// The entry points of abi.h.
#include <stdlib.h>

#include "attention.h"
#include "program.h"
#include "session.h"

const aot_info *aot_describe(void) {
  static const aot_info info = {
      sizeof info, AOT_ABI_VERSION,
      AOT_CAN_CHECK_INPUTS | AOT_CAN_PROFILE | AOT_CAN_SAMPLE | AOT_CAN_PROBE | AOT_CAN_PAUSE};
  return &info;
}

bool host_has_our_features(void) {
  static const char *const features[] = {AOT_FEATURES NULL};
  for (const char *const *feature = features; *feature; feature++)
    if (!aot_host_has(*feature)) return false;
  return true;
}

const char *aot_open(const aot_options *options, aot_session **session) {
  if (!host_has_our_features()) return "this CPU lacks instructions that the library uses";
  if (options->size < sizeof *options) return "the options struct is too small";
  if (options->weights_bytes != WEIGHTS_BYTES) return "the weights belong to another library";
  if ((uintptr_t)options->weights % CACHE_LINE) return "the weights are not aligned";
  if (options->threads < 1) return "there must be at least one thread";
  aot_session *opened = malloc(sizeof *opened);
  if (!opened) return "out of memory";
  *opened = (aot_session){pool_start(options->threads), options->weights};
  if (!opened->pool) {
    free(opened);
    return "the system refused to start the threads";
  }
  *session = opened;
  return NULL;
}

// A kernel may use its scratch as whole pages.
static uint64_t round_up_to_block(uint64_t rows) { return (rows + BLOCK - 1) / BLOCK * BLOCK; }

uint64_t aot_workspace_bytes(uint32_t program, uint64_t rows) {
  return program < PROGRAM_COUNT ? PROGRAMS[program].workspace_row_bytes * round_up_to_block(rows)
                                 : 0;
}

uint64_t lap(const Frame *frame, size_t op, uint64_t start) {
  if (!frame->op_nanoseconds) return 0;
  uint64_t now = now_ns();
  frame->op_nanoseconds[op] += now - start;
  return now;
}

const char *aot_run(aot_session *session, const aot_call *call) {
  if (call->size < sizeof *call) return "the call struct is too small";
  if (call->program >= PROGRAM_COUNT) return "there is no such program";
  const Program *program = &PROGRAMS[call->program];
  if (call->tensor_count != program->tensor_count) return "the number of tensors is wrong";
  for (size_t i = 0; i < call->tensor_count; i++)
    if (call->tensors[i].rows < 0 || call->tensors[i].rows > INT32_MAX)
      return "a tensor's row count is out of range";
  const char *fault = program->check(call->tensors);
  if (fault) return fault;
  size_t rows = round_up_to_block(program->tallest(call->tensors));
  if ((uintptr_t)call->workspace % CACHE_LINE) return "the workspace is not aligned";
  if (call->workspace_bytes < aot_workspace_bytes(call->program, rows))
    return "the workspace is too small";
  program->run(&(Frame){session->pool, session->weights, call->tensors, call->workspace, rows,
                        call->op_nanoseconds});
  return NULL;
}

const char *aot_run_with_pauses(aot_session *session, const aot_call *call,
                                uint64_t (*pause)(void)) {
  Pauses pauses = {pause};
  // No task is running at a pause, and kernels allocate nothing, so a jump out leaves no trace.
  if (setjmp(pauses.cancelled)) return "the run was cancelled";
  pool_set_pauses(session->pool, &pauses);
  const char *fault = aot_run(session, call);
  pool_set_pauses(session->pool, NULL);
  return fault;
}

void aot_close(aot_session *session) {
  if (!session) return;
  pool_stop(session->pool);
  free(session);
}
