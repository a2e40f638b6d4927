// Each thread's stack of contexts. The driver refuses a thread that has none.
#include "device.h"

#define MAX_DEPTH 16

static struct CUctx_st {
  char unused;
} primary;
static _Thread_local CUcontext stack[MAX_DEPTH];
static _Thread_local int depth;

CUcontext primary_context(void) { return &primary; }

CUcontext current_context(void) { return depth ? stack[depth - 1] : NULL; }

void set_context(CUcontext context) {
  pop_context();
  push_context(context);
}

bool push_context(CUcontext context) {
  if (context != &primary || depth == MAX_DEPTH) return false;
  stack[depth++] = context;
  return true;
}

CUcontext pop_context(void) { return depth ? stack[--depth] : NULL; }
