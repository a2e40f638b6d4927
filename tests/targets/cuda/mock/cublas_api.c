// libcublas.so.13. A product counts as one kernel. Arguments that go unread are left out.
#include <stdlib.h>

#include "device.h"

typedef struct {
  CUstream stream;
} Handle;

int cublasCreate_v2(Handle **handle) {
  *handle = calloc(1, sizeof **handle);
  return 0;
}

int cublasDestroy_v2(Handle *handle) {
  free(handle);
  return 0;
}

int cublasSetStream_v2(Handle *handle, CUstream stream) {
  handle->stream = stream;
  return 0;
}

int cublasGetMathMode(Handle *handle, int *mode) {
  *mode = 0;
  return 0;
}

#define KERNEL(name)                       \
  int name(Handle *handle) {               \
    enqueue_kernel(#name, handle->stream); \
    return 0;                              \
  }

KERNEL(cublasGemmEx)
KERNEL(cublasGemmStridedBatchedEx)
KERNEL(cublasSgemm_v2)
KERNEL(cublasSgemmStridedBatched)
KERNEL(cublasSgeam)
KERNEL(cublasScopy_v2)
