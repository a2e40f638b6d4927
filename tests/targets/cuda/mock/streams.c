// Streams, and their capture into graphs. Work is done at once, so a stream is only a name.
#include <stdlib.h>

#include "device.h"

struct CUstream_st {
  bool is_destroyed;
};

// A kernel, or else memory that a copy or a fill touches.
typedef struct {
  const char *kernel;
  const void *address;
  size_t size;
} Node;

struct CUgraph_st {
  Node *nodes;
  size_t count;
};

// The process has one capture at a time, whose rules bind every thread, as in CUDA's global mode.
static CUgraph captured;
static CUstream captured_stream;

// One within the device returns before it ends, and ONNX Runtime's streams do not wait for it.
static bool is_copy_running;

void leave_copy_running(void) { is_copy_running = true; }

static void forbid_beside_copy(void) {
  if (is_copy_running) record_fault("a kernel beside a copy that nobody waited for");
}

CUstream create_stream(void) { return calloc(1, sizeof(struct CUstream_st)); }

static void check_stream(CUstream stream) {
  bool is_default = !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
  if (!is_default && stream->is_destroyed) record_fault("a use of a destroyed stream");
}

// It is never freed, so that a later use is seen.
CUresult destroy_stream(CUstream stream) {
  if (!stream) return CUDA_ERROR_INVALID_HANDLE;
  check_stream(stream);
  stream->is_destroyed = true;
  return CUDA_SUCCESS;
}

CUresult synchronize(CUstream stream) {
  check_stream(stream);
  if (!stream || is_capturing(stream)) forbid_in_capture("a synchronization");
  if (!stream) is_copy_running = false;
  record("wait", "");
  return CUDA_SUCCESS;
}

bool is_capturing(CUstream stream) { return captured && stream == captured_stream; }

void forbid_in_capture(const char *action) {
  if (captured) record_fault("%s during capture", action);
}

void begin_capture(CUstream stream) {
  forbid_in_capture("another capture");
  record("capture", "");
  captured_stream = stream;
  captured = calloc(1, sizeof *captured);
}

CUgraph end_capture(void) {
  CUgraph graph = captured;
  captured = NULL;
  return graph;
}

void replay(CUgraph graph) {
  forbid_in_capture("a replay");
  forbid_beside_copy();
  record("replay", "");
  for (const Node *node = graph->nodes; node < graph->nodes + graph->count; node++) {
    if (node->kernel) {
      record("replayed", node->kernel);
    } else {
      check_bounds("a replay", node->address, node->size);
    }
  }
}

// Returns whether the node went into a graph.
static bool capture(Node node, CUstream stream) {
  check_stream(stream);
  if (!is_capturing(stream)) {
    forbid_in_capture("work on another stream");  // which no replay would repeat
    return false;
  }
  captured->nodes = realloc(captured->nodes, (captured->count + 1) * sizeof node);
  captured->nodes[captured->count++] = node;
  return true;
}

void enqueue_kernel(const char *name, CUstream stream) {
  if (stream) forbid_beside_copy();
  if (!capture((Node){.kernel = name}, stream)) record("launched", name);
}

void enqueue_access(const void *address, size_t size, CUstream stream) {
  capture((Node){.address = address, .size = size}, stream);
}
