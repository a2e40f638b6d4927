// The part of libcudart.so.13 that nvcc's generated code calls: to register kernels, and for
// <<<>>>.
#include <cuda_runtime_api.h>

#include "device.h"

static _Thread_local cudaLaunchConfig_t pushed;

void **__cudaRegisterFatBinary(void *binary) {
  static void *handle;
  return &handle;
}

void __cudaRegisterFunction(void **handle, const char *function, char *symbol, const char *name) {
  register_kernel(function, name);
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_size,
                                     cudaStream_t stream) {
  pushed = (cudaLaunchConfig_t){
      .gridDim = grid, .blockDim = block, .dynamicSmemBytes = shared_size, .stream = stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_size,
                                       cudaStream_t *stream) {
  *grid = pushed.gridDim;
  *block = pushed.blockDim;
  *shared_size = pushed.dynamicSmemBytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void **kernel, const void *function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments,
                               size_t shared_size, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_size, stream);
}
