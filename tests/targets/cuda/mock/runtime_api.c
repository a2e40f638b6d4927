// libcudart.so.13, as far as ONNX Runtime uses it.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include "device.h"

#define CUDA_13 13000

static _Thread_local cudaError_t last_error;

// The two APIs number their errors alike. A runtime call gives its thread the primary context.
static cudaError_t finish(CUresult result) {
  if (!current_context()) set_context(primary_context());
  if (result) last_error = (cudaError_t)result;
  return (cudaError_t)result;
}

static cudaError_t answer(int *where, int value) {
  *where = value;
  return cudaSuccess;
}

// Errors

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char *cudaGetErrorString(cudaError_t error) {
  const char *text;
  cuGetErrorString((CUresult)error, &text);
  return text;
}

const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

// The device

cudaError_t cudaDriverGetVersion(int *version) { return answer(version, CUDA_13); }
cudaError_t cudaRuntimeGetVersion(int *version) { return answer(version, CUDA_13); }
cudaError_t cudaGetDeviceCount(int *count) { return answer(count, 1); }
cudaError_t cudaGetDevice(int *device) { return answer(device, 0); }
cudaError_t cudaSetDevice(int ordinal) { return finish(cuDeviceGet(&(CUdevice){0}, ordinal)); }

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  return answer(value, device_attribute((CUdevice_attribute)attribute));
}

#define ATTRIBUTE(name) device_attribute(CU_DEVICE_ATTRIBUTE_##name)

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  *properties = (struct cudaDeviceProp){
      .name = DEVICE_NAME,
      .major = ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR),
      .minor = ATTRIBUTE(COMPUTE_CAPABILITY_MINOR),
      .totalGlobalMem = total_memory(),
      .multiProcessorCount = ATTRIBUTE(MULTIPROCESSOR_COUNT),
      .warpSize = ATTRIBUTE(WARP_SIZE),
      .maxBlocksPerMultiProcessor = ATTRIBUTE(MAX_BLOCKS_PER_MULTIPROCESSOR),
      .maxThreadsPerMultiProcessor = ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR),
      .maxThreadsPerBlock = ATTRIBUTE(MAX_THREADS_PER_BLOCK),
      .maxThreadsDim = {ATTRIBUTE(MAX_BLOCK_DIM_X), ATTRIBUTE(MAX_BLOCK_DIM_Y),
                        ATTRIBUTE(MAX_BLOCK_DIM_Z)},
      .maxGridSize = {ATTRIBUTE(MAX_GRID_DIM_X), ATTRIBUTE(MAX_GRID_DIM_Y),
                      ATTRIBUTE(MAX_GRID_DIM_Z)},
      .regsPerBlock = ATTRIBUTE(MAX_REGISTERS_PER_BLOCK),
      .regsPerMultiprocessor = ATTRIBUTE(MAX_REGISTERS_PER_MULTIPROCESSOR),
      .sharedMemPerBlock = ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK),
      .sharedMemPerBlockOptin = ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
      .sharedMemPerMultiprocessor = ATTRIBUTE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
      .l2CacheSize = ATTRIBUTE(L2_CACHE_SIZE),
      .memoryBusWidth = ATTRIBUTE(GLOBAL_MEMORY_BUS_WIDTH),
      .unifiedAddressing = ATTRIBUTE(UNIFIED_ADDRESSING),
      .cooperativeLaunch = ATTRIBUTE(COOPERATIVE_LAUNCH),
  };
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) record_fault("the mock lacks %s", name);
  if (status)
    *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

// Memory

cudaError_t cudaMalloc(void **address, size_t size) {
  return finish(allocate(DEVICE, address, size));
}
cudaError_t cudaFree(void *address) { return finish(release(DEVICE, address)); }
cudaError_t cudaMallocHost(void **address, size_t size) {
  return finish(allocate(PINNED, address, size));
}
cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags) {
  return cudaMallocHost(address, size);
}
cudaError_t cudaFreeHost(void *address) { return finish(release(PINNED, address)); }

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  *total = total_memory();
  *available = *total - used_memory();
  return finish(CUDA_SUCCESS);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes,
                                     const void *address) {
  static const enum cudaMemoryType types[] = {
      [PAGEABLE] = cudaMemoryTypeUnregistered,
      [PINNED] = cudaMemoryTypeHost,
      [DEVICE] = cudaMemoryTypeDevice,
  };
  *attributes = (struct cudaPointerAttributes){.type = types[place_of(address)]};
  return cudaSuccess;
}

static enum cudaMemcpyKind direction(const void *to, const void *from) {
  if (place_of(from) == DEVICE) {
    return place_of(to) == DEVICE ? cudaMemcpyDeviceToDevice : cudaMemcpyDeviceToHost;
  }
  return place_of(to) == DEVICE ? cudaMemcpyHostToDevice : cudaMemcpyHostToHost;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (size && kind != cudaMemcpyDefault && kind != direction(to, from)) {
    record_fault("a copy whose addresses are not of its stated direction");
  }
  return finish(copy(to, from, size, stream));
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, size, kind, NULL);
}

cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch,
                              size_t width, size_t height, enum cudaMemcpyKind kind,
                              cudaStream_t stream) {
  cudaError_t error = cudaSuccess;
  for (size_t row = 0; row < height && !error; row++) {
    error = cudaMemcpyAsync((char *)to + row * to_pitch, (const char *)from + row * from_pitch,
                            width, kind, stream);
  }
  return error;
}

cudaError_t cudaMemsetAsync(void *address, int byte, size_t size, cudaStream_t stream) {
  return finish(fill(address, byte, size, stream));
}

cudaError_t cudaMemset(void *address, int byte, size_t size) {
  return cudaMemsetAsync(address, byte, size, NULL);
}

// The one symbol that ONNX Runtime reads is how much shared memory an attention kernel needs.
cudaError_t cudaMemcpyFromSymbol(void *to, const void *symbol, size_t size, size_t offset,
                                 enum cudaMemcpyKind kind) {
  static const unsigned shared_size = 40000;  // which fits every GPU
  if (size != sizeof shared_size) record_fault("the mock lacks a symbol of %zu bytes", size);
  return finish(copy(to, &shared_size, size == sizeof shared_size ? size : 0, NULL));
}

// Streams and events

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
  *stream = create_stream();
  return finish(CUDA_SUCCESS);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  return cudaStreamCreate(stream);
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return finish(destroy_stream(stream)); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return finish(synchronize(stream)); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return finish(synchronize(stream)); }
cudaError_t cudaDeviceSynchronize(void) { return finish(synchronize(NULL)); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return finish(synchronize(NULL)); }

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *argument) {
  forbid_in_capture("a host function");  // ONNX Runtime's free their argument, so they run once
  function(argument);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
  static char only_event;
  *event = (cudaEvent_t)&only_event;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  return cudaEventCreate(event);
}

// All kernels are equally fast, so a library that times its candidates always picks the same one.
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = 1;
  return cudaSuccess;
}

// Graphs

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  begin_capture(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  if (!is_capturing(stream)) return finish(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
  *graph = end_capture();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph,
                                 unsigned long long flags) {
  *executable = (cudaGraphExec_t)graph;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  replay((cudaGraph_t)executable);
  return finish(CUDA_SUCCESS);
}

// Kernels

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments,
                             size_t shared_size, cudaStream_t stream) {
  return finish(launch(function, grid, block, shared_size, stream));
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function,
                                void **arguments) {
  return finish(launch(function, config->gridDim, config->blockDim, config->dynamicSmemBytes,
                       config->stream));
}

cudaError_t cudaFuncSetAttribute(const void *function, enum cudaFuncAttribute attribute,
                                 int value) {
  return finish(cuFuncSetAttribute((CUfunction)function, (CUfunction_attribute)attribute, value));
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
  *attributes = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = ATTRIBUTE(MAX_THREADS_PER_BLOCK),
      .numRegs = 32,
      .ptxVersion = compute_capability(),
      .binaryVersion = compute_capability(),
  };
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks,
                                                                   const void *function,
                                                                   int threads, size_t shared_size,
                                                                   unsigned flags) {
  return answer(blocks, 2);
}
