// One GPU whose kernels do nothing. CUDA's driver and runtime APIs are two faces of it.
#pragma once

#include <cuda.h>
#include <stdbool.h>
#include <stddef.h>
#include <vector_types.h>

// journal.c

void record(const char *kind, const char *detail);
__attribute__((format(printf, 1, 2))) void record_fault(const char *format, ...);
// The lines "KIND DETAIL" since the last call, valid until the next.
const char *take_journal(void);

// hardware.c

#define DEVICE_NAME "Mock GPU"
int compute_capability(void);  // 90 for sm_90
size_t total_memory(void);
int device_attribute(CUdevice_attribute attribute);

// context.c

CUcontext primary_context(void);
CUcontext current_context(void);
void set_context(CUcontext context);
bool push_context(CUcontext context);
CUcontext pop_context(void);

// memory.c

typedef enum { PAGEABLE, PINNED, DEVICE } Place;
Place place_of(const void *address);
size_t used_memory(void);
size_t peak_memory(void);
size_t pinned_memory(void);
CUresult allocate(Place place, void **address, size_t size);
CUresult release(Place place, void *address);
bool check_bounds(const char *action, const void *address, size_t size);
CUresult copy(void *to, const void *from, size_t size, CUstream stream);
CUresult fill(void *address, int byte, size_t size, CUstream stream);

// streams.c

CUstream create_stream(void);
CUresult destroy_stream(CUstream stream);
CUresult synchronize(CUstream stream);
void leave_copy_running(void);
bool is_capturing(CUstream stream);
void forbid_in_capture(const char *action);
void begin_capture(CUstream stream);
CUgraph end_capture(void);
void replay(CUgraph graph);
void enqueue_kernel(const char *name, CUstream stream);
void enqueue_access(const void *address, size_t size, CUstream stream);

// kernels.c

void register_kernel(const void *function, const char *name);
// For a kernel from a cubin, which has no function on the host.
void *load_kernel(const char *name);
CUresult allow_shared_memory(const void *function, int size);
CUresult launch(const void *function, dim3 grid, dim3 block, size_t shared_size, CUstream stream);
