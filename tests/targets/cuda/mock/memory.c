// Device and pinned memory. No address is used twice, so a stale pointer is always seen.
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "device.h"

#define ADDRESS_SPACE (256UL << 30)
#define PAGE (64UL << 10)  // a multiple of any host's

typedef struct {
  char *start;
  size_t size;
  bool is_live;
} Allocation;

typedef struct {
  char *base;
  size_t top, used, peak;
  Allocation *allocations;  // by rising address
  size_t count;
} Heap;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Heap heaps[DEVICE + 1];
// The host crashes if it touches a device address, as with a GPU. The bytes lie here instead.
static char *device_bytes;

static char *reserve(int protection) {
  char *start =
      mmap(NULL, ADDRESS_SPACE, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) abort();
  return start;
}

__attribute__((constructor)) static void reserve_heaps(void) {
  heaps[PINNED].base = reserve(PROT_READ | PROT_WRITE);
  heaps[DEVICE].base = reserve(PROT_NONE);
  device_bytes = reserve(PROT_READ | PROT_WRITE);
}

Place place_of(const void *address) {
  for (Place place = PINNED; place <= DEVICE; place++) {
    if ((uintptr_t)address - (uintptr_t)heaps[place].base < ADDRESS_SPACE) return place;
  }
  return PAGEABLE;
}

size_t used_memory(void) { return heaps[DEVICE].used; }
size_t peak_memory(void) { return heaps[DEVICE].peak; }
size_t pinned_memory(void) { return heaps[PINNED].used; }

static char *bytes_at(const void *address) {
  char *byte = (char *)address;
  return place_of(address) == DEVICE ? device_bytes + (byte - heaps[DEVICE].base) : byte;
}

// Drops whole pages, so that a cache of gigabytes costs the host nothing.
static void clear(char *bytes, size_t size) {
  size_t head = -(uintptr_t)bytes % PAGE;
  if (head > size) head = size;
  size_t tail = (size - head) % PAGE;
  memset(bytes, 0, head);
  madvise(bytes + head, size - head - tail, MADV_DONTNEED);
  memset(bytes + size - tail, 0, tail);
}

static Allocation *last_at_or_before(const Heap *heap, const char *address) {
  size_t low = 0, high = heap->count;
  while (low < high) {
    size_t middle = (low + high) / 2;
    if (heap->allocations[middle].start <= address) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low ? &heap->allocations[low - 1] : NULL;
}

CUresult allocate(Place place, void **address, size_t size) {
  forbid_in_capture("an allocation");
  Heap *heap = &heaps[place];
  size_t capacity = place == DEVICE ? total_memory() : ADDRESS_SPACE;
  pthread_mutex_lock(&lock);
  bool fits = size <= capacity - heap->used && heap->top + size + 2 * PAGE <= ADDRESS_SPACE;
  if (fits) {
    *address = heap->base + heap->top;
    heap->allocations = realloc(heap->allocations, (heap->count + 1) * sizeof(Allocation));
    heap->allocations[heap->count++] = (Allocation){*address, size, .is_live = true};
    heap->top += (size / PAGE + 2) * PAGE;  // with a gap, so that an overrun is in no allocation
    heap->used += size;
    if (heap->used > heap->peak) heap->peak = heap->used;
  }
  pthread_mutex_unlock(&lock);
  return fits ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult release(Place place, void *address) {
  if (!address) return CUDA_SUCCESS;
  forbid_in_capture("a free");
  pthread_mutex_lock(&lock);
  Allocation *found = last_at_or_before(&heaps[place], address);
  bool is_valid = found && found->start == address && found->is_live;
  if (is_valid) {
    found->is_live = false;
    heaps[place].used -= found->size;
    clear(bytes_at(address), found->size);
  }
  pthread_mutex_unlock(&lock);
  if (is_valid) return CUDA_SUCCESS;
  record_fault("a free of what is not allocated");
  return CUDA_ERROR_INVALID_VALUE;
}

bool check_bounds(const char *action, const void *address, size_t size) {
  Place place = place_of(address);
  if (place == PAGEABLE) return true;
  pthread_mutex_lock(&lock);
  Allocation *found = last_at_or_before(&heaps[place], address);
  bool is_live = found && found->is_live;
  bool is_within = is_live && (const char *)address - found->start + size <= found->size;
  pthread_mutex_unlock(&lock);
  if (!is_within) record_fault("%s %s", action, is_live ? "out of bounds" : "of freed memory");
  return is_within;
}

CUresult copy(void *to, const void *from, size_t size, CUstream stream) {
  if (!size) return CUDA_SUCCESS;
  if (!check_bounds("a copy", to, size) || !check_bounds("a copy", from, size)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  // A replay would use the host's buffer again, after ONNX Runtime has given it to another.
  if (place_of(to) != DEVICE || place_of(from) != DEVICE) forbid_in_capture("a host copy");
  if (place_of(from) == DEVICE && place_of(to) != DEVICE) record("read", "");
  enqueue_access(to, size, stream);
  enqueue_access(from, size, stream);
  memmove(bytes_at(to), bytes_at(from), size);
  return CUDA_SUCCESS;
}

CUresult fill(void *address, int byte, size_t size, CUstream stream) {
  if (!size) return CUDA_SUCCESS;
  if (place_of(address) == PAGEABLE) {
    record_fault("a fill of pageable memory");
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (!check_bounds("a fill", address, size)) return CUDA_ERROR_INVALID_VALUE;
  enqueue_access(address, size, stream);
  if (byte) {
    memset(bytes_at(address), byte, size);
  } else {
    clear(bytes_at(address), size);
  }
  return CUDA_SUCCESS;
}
