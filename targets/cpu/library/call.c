#include "call.h"

enum { POLL_NANOSECONDS = 10 * 1000 * 1000 };

typedef struct {
  Native *native;
  bool is_cancelled;
} Poller;

// The ABI's pause takes no argument. This is set only for the length of a call.
static _Thread_local Poller *current_poller;

aotpack_status check_cancellation(Native *native, aotpack_error *error) {
  Cancellation app = native->cancellation;
  if (!app.should_cancel || !app.should_cancel(app.context)) return AOTPACK_OK;
  return fail(error, AOTPACK_CANCELLED, "should_cancel cancelled");
}

static uint64_t poll_app(void) {
  Poller *poller = current_poller;
  poller->is_cancelled = check_cancellation(poller->native, NULL) != AOTPACK_OK;
  return poller->is_cancelled ? 0 : POLL_NANOSECONDS;
}

static aotpack_status run(Native *native, const aot_call *call, bool is_brief,
                          aotpack_error *error) {
  const char *fault;
  if (is_brief || !native->cancellation.should_cancel || !native->run_with_pauses) {
    fault = native->run(native->session, call);
  } else {
    Poller poller = {native, false}, *outer = current_poller;  // the app may call another handle
    current_poller = &poller;
    fault = native->run_with_pauses(native->session, call, poll_app);
    current_poller = outer;
    if (poller.is_cancelled) return fail(error, AOTPACK_CANCELLED, "should_cancel cancelled");
  }
  if (fault) return fail(error, AOTPACK_FAILED, "the model refused its inputs: %s", fault);
  return AOTPACK_OK;
}

static aotpack_status check_weights(Native *native, aotpack_error *error) {
  if (!was_overwritten(&native->weights)) return AOTPACK_OK;
  return fail(error, AOTPACK_DAMAGED, "the model's weights were overwritten; open it again");
}

aotpack_status call_program(Native *native, uint32_t program, const aot_tensor *tensors,
                            size_t count, size_t tallest, aotpack_error *error) {
  TRY(check_weights(native, error));
  if (!reserve(&native->workspace, native->workspace_bytes(program, tallest)))
    return out_of_memory(error);
  aot_call call = {.size = sizeof call,
                   .program = program,
                   .tensors = tensors,
                   .tensor_count = count,
                   .workspace = native->workspace.data,
                   .workspace_bytes = native->workspace.size};
  TRY(run(native, &call, tallest == 1, error));
  return check_weights(native, error);
}

aotpack_status native_run(Native *native, const Program *program,
                          const aot_tensor inputs[INPUT_KINDS], aot_tensor output, size_t tallest,
                          aotpack_error *error) {
  aot_tensor tensors[MAX_INPUTS + 1];
  for (size_t i = 0, group = 0; i < program->input_count; i++) {
    aot_tensor input = inputs[program->inputs[i]];
    if (program->inputs[i] == BLOCK_TABLE)  // it has a row for each cache group
      input = (aot_tensor){(int32_t *)input.data + group++ * input.columns, 1, input.columns};
    tensors[i] = input;
  }
  tensors[program->input_count] = output;
  return call_program(native, program->number, tensors, program->input_count + 1, tallest, error);
}

aotpack_status native_sample(Native *native, aot_tensor logits, aot_draw draw, int32_t *token,
                             aotpack_error *error) {
  const char *fault = native->sample(native->session, &logits, &draw, 1, token);
  if (!fault && *token < 0) fault = "the model's logits are not finite (NaN or infinity)";
  return fault ? fail(error, AOTPACK_FAILED, "%s", fault) : AOTPACK_OK;
}
