// The kernels' names, and the limits that a launch must keep.
#include <search.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "device.h"

typedef struct {
  const void *function;
  const char *name;
  int shared_limit;
} Kernel;

static void *kernels;  // a tree of search.h

static int compare(const void *left, const void *right) {
  uintptr_t a = (uintptr_t)((const Kernel *)left)->function;
  uintptr_t b = (uintptr_t)((const Kernel *)right)->function;
  return (a > b) - (a < b);
}

static Kernel *find_kernel(const void *function) {
  Kernel **found = tfind(&(Kernel){.function = function}, &kernels, compare);
  if (!found) record_fault("a kernel that was never registered");
  return found ? *found : NULL;
}

void register_kernel(const void *function, const char *name) {
  Kernel *kernel = malloc(sizeof *kernel);
  int usual_limit = device_attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK);
  *kernel = (Kernel){function, name, usual_limit};
  tsearch(kernel, &kernels, compare);
}

void *load_kernel(const char *name) {
  char *handle = strdup(name);
  register_kernel(handle, handle);
  return handle;
}

// A refusal is no fault: this is how a library learns which of its tilings fit.
CUresult allow_shared_memory(const void *function, int size) {
  Kernel *kernel = find_kernel(function);
  if (!kernel || size > device_attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  kernel->shared_limit = size;
  return CUDA_SUCCESS;
}

// The limits of y and z are the two attributes after that of x.
static bool is_within(dim3 extent, CUdevice_attribute x_limit) {
  unsigned sizes[] = {extent.x, extent.y, extent.z};
  for (int axis = 0; axis < 3; axis++) {
    if (!sizes[axis] || sizes[axis] > (unsigned)device_attribute(x_limit + axis)) return false;
  }
  return true;
}

CUresult launch(const void *function, dim3 grid, dim3 block, size_t shared_size, CUstream stream) {
  const Kernel *kernel = find_kernel(function);
  if (!kernel) return CUDA_ERROR_INVALID_HANDLE;
  unsigned most_threads = device_attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  if (!is_within(grid, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X) ||
      !is_within(block, CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X) ||
      block.x * block.y * block.z > most_threads || shared_size > (size_t)kernel->shared_limit) {
    record_fault("an invalid launch: grid %ux%ux%u, block %ux%ux%u, %zu shared bytes, of %s",
                 grid.x, grid.y, grid.z, block.x, block.y, block.z, shared_size, kernel->name);
    return CUDA_ERROR_INVALID_VALUE;
  }
  enqueue_kernel(kernel->name, stream);
  return CUDA_SUCCESS;
}
