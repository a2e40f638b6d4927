// libcuda.so.1. The header gives many of these names their suffix _v2.
#include <elf.h>
#include <stdio.h>
#include <string.h>

#include "device.h"

#define REQUIRE_CONTEXT() \
  if (!current_context()) return refuse(__func__, "with no context", CUDA_ERROR_INVALID_CONTEXT)
#define REQUIRE_DEVICE_ADDRESS(address)      \
  if (place_of((void *)(address)) != DEVICE) \
  return refuse(__func__, "with a host address for a device's", CUDA_ERROR_INVALID_VALUE)

static CUresult refuse(const char *call, const char *reason, CUresult error) {
  record_fault("%s %s", call, reason);
  return error;
}

CUresult cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "refused by the mock";
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **text) { return cuGetErrorString(error, text); }

// The device

CUresult cuDeviceGetCount(int *count) {
  *count = 1;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  *device = ordinal;
  return ordinal ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
  snprintf(name, size, DEVICE_NAME);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  *value = device_attribute(attribute);
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *total, CUdevice device) {
  *total = total_memory();
  return CUDA_SUCCESS;
}

// Contexts

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  *context = primary_context();
  return CUDA_SUCCESS;
}

// The runtime holds the context too, so it is never destroyed.
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return CUDA_SUCCESS; }

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = current_context();
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (context && context != primary_context()) return CUDA_ERROR_INVALID_CONTEXT;
  set_context(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return push_context(context) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  REQUIRE_CONTEXT();
  CUcontext popped = pop_context();
  if (context) *context = popped;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) { return cuStreamSynchronize(NULL); }

// Streams

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  REQUIRE_CONTEXT();
  *stream = create_stream();
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  if (!stream) REQUIRE_CONTEXT();
  return synchronize(stream);
}

CUresult cuStreamDestroy(CUstream stream) { return destroy_stream(stream); }

// Memory

CUresult cuMemGetInfo(size_t *available, size_t *total) {
  REQUIRE_CONTEXT();
  *total = total_memory();
  *available = *total - used_memory();
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
  REQUIRE_CONTEXT();
  return size ? allocate(DEVICE, (void **)address, size) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemFree(CUdeviceptr address) {
  REQUIRE_CONTEXT();
  return release(DEVICE, (void *)address);
}

CUresult cuMemAllocHost(void **address, size_t size) {
  REQUIRE_CONTEXT();
  return allocate(PINNED, address, size);
}

CUresult cuMemFreeHost(void *address) {
  REQUIRE_CONTEXT();
  return release(PINNED, address);
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char byte, size_t size, CUstream stream) {
  REQUIRE_CONTEXT();
  return fill((void *)address, byte, size, stream);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
  REQUIRE_CONTEXT();
  REQUIRE_DEVICE_ADDRESS(to);
  return copy((void *)to, from, size, stream);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
  REQUIRE_CONTEXT();
  REQUIRE_DEVICE_ADDRESS(from);
  return copy(to, (void *)from, size, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  REQUIRE_CONTEXT();
  REQUIRE_DEVICE_ADDRESS(to);
  REQUIRE_DEVICE_ADDRESS(from);
  return copy((void *)to, (void *)from, size, stream);
}

CUresult cuMemsetD8(CUdeviceptr address, unsigned char byte, size_t size) {
  return cuMemsetD8Async(address, byte, size, NULL);
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) {
  return cuMemcpyHtoDAsync(to, from, size, NULL);
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) {
  return cuMemcpyDtoHAsync(to, from, size, NULL);
}

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t size) {
  leave_copy_running();
  return cuMemcpyDtoDAsync(to, from, size, NULL);
}

// Kernels

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_size,
                        CUstream stream, void **arguments, void **extra) {
  dim3 grid = {grid_x, grid_y, grid_z}, block = {block_x, block_y, block_z};
  return launch(function, grid, block, shared_size, stream);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments,
                          void **extra) {
  REQUIRE_CONTEXT();
  for (unsigned i = 0; i < config->numAttrs; i++) {
    bool is_early = config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    if (!is_early || device_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) < 9) {
      return refuse(__func__, "with an attribute that this GPU lacks", CUDA_ERROR_INVALID_VALUE);
    }
  }
  dim3 grid = {config->gridDimX, config->gridDimY, config->gridDimZ};
  dim3 block = {config->blockDimX, config->blockDimY, config->blockDimZ};
  return launch(function, grid, block, config->sharedMemBytes, config->hStream);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  REQUIRE_CONTEXT();
  return memcmp(image, ELFMAG, SELFMAG) ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = load_kernel(name);
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
  return allow_shared_memory(function, value);
}

// Graphs. An executable is its graph, which is never freed.

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  begin_capture(stream);
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
  *graph = end_capture();
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph,
                                     unsigned long long flags) {
  *executable = (CUgraphExec)graph;
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  replay((CUgraph)executable);
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) { return CUDA_SUCCESS; }

CUresult cuGraphExecDestroy(CUgraphExec executable) { return CUDA_SUCCESS; }
