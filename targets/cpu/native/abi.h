// The whole interface between a package's native library and its host. docs/package-format.md
// describes it. Structs begin with their size and grow only at the end.
#pragma once

#include <stdint.h>

#define AOT_ABI_VERSION 1

#if defined(AOT_NO_EXPORTS)  // in a static library
#define AOT_EXPORT
#elif defined(_WIN32)
#define AOT_EXPORT __declspec(dllexport)
#else
#define AOT_EXPORT __attribute__((visibility("default")))
#endif

// The library checks every index and shape that aot_run is given.
#define AOT_CAN_CHECK_INPUTS (1u << 0)
// It honours aot_call's `op_nanoseconds`, and has the functions that measure the machine.
#define AOT_CAN_PROFILE (1u << 1)
// It has aot_sample.
#define AOT_CAN_SAMPLE (1u << 2)
// It has aot_probe and aot_agrees_with.
#define AOT_CAN_PROBE (1u << 3)
// It has aot_run_with_pauses.
#define AOT_CAN_PAUSE (1u << 4)

typedef struct {
  uint32_t size;
  uint32_t abi_version;
  uint64_t capabilities;
} aot_info;

typedef struct {
  uint32_t size;
  uint32_t threads;
  const void *weights;  // aligned to 64 bytes, and alive until aot_close
  uint64_t weights_bytes;
} aot_options;

// A dense row-major matrix. Its program fixes the type of its elements.
typedef struct {
  void *data;
  int64_t rows, columns;
} aot_tensor;

typedef struct {
  uint32_t size;
  uint32_t program;
  const aot_tensor *tensors;  // the program's inputs, then its outputs
  uint64_t tensor_count;
  void *workspace;  // aligned to 64 bytes
  uint64_t workspace_bytes;
  uint64_t *op_nanoseconds;  // optional: each of the program's ops adds its time to its own entry
} aot_call;

// How to draw one token. The filters apply in the order top_k, min_p, top_p.
typedef struct {
  uint64_t seed;
  uint32_t position;  // the random numbers depend on this and the seed alone
  uint32_t row;
  uint32_t top_k;     // 0 for no limit
  float temperature;  // 0 for the likeliest token
  float top_p, min_p;
} aot_draw;

typedef struct aot_session aot_session;

AOT_EXPORT const aot_info *aot_describe(void);

// Whether this CPU and its operating system offer a feature such as "avx2".
AOT_EXPORT int aot_host_has(const char *feature);

// The first runs a small fixed computation, and returns 0 if it cannot run. The second says
// whether its results are those of another variant of the same package, but for rounding.
#define AOT_PROBE_RESULTS 2240
AOT_EXPORT int aot_probe(float *results);
AOT_EXPORT int aot_agrees_with(int (*other_probe)(float *results));

// Functions that can fail return a static message, or NULL on success.
AOT_EXPORT const char *aot_open(const aot_options *options, aot_session **session);

// The workspace that a call needs when no value in it has more than `rows` rows.
AOT_EXPORT uint64_t aot_workspace_bytes(uint32_t program, uint64_t rows);

// Runs one program to its end. A session takes one call at a time.
AOT_EXPORT const char *aot_run(aot_session *session, const aot_call *call);

// The same, but calls `pause` on the caller's thread before its first task, and again each time
// that the nanoseconds which it returned have passed. Until `pause` returns, the session may take
// other calls, with another workspace. If it returns 0, the run ends there with no results.
AOT_EXPORT const char *aot_run_with_pauses(aot_session *session, const aot_call *call,
                                           uint64_t (*pause)(void));

// Gives each draw a token from float32 logits, or -1 if its row has a NaN or no finite peak.
AOT_EXPORT const char *aot_sample(aot_session *session, const aot_tensor *logits,
                                  const aot_draw *draws, uint64_t count, int32_t *tokens);

// Work for a host to time, as the machine's ceilings. The first reads memory on every thread.
// The second runs the instruction under int8 products, and returns how many operations it did.
AOT_EXPORT void aot_read_memory(aot_session *session, const void *memory, uint64_t bytes);
AOT_EXPORT uint64_t aot_multiply_integers(aot_session *session, uint64_t rounds);

AOT_EXPORT void aot_close(aot_session *session);
