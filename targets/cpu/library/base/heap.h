// A binary min-heap of integers.
#pragma once

#include "base/list.h"

typedef LIST(uint64_t) Heap;

static inline void heap_push(Heap *heap, uint64_t key) {
  if (!MAKE_ROOM(heap, heap->count + 1)) return;
  size_t at = heap->count++;
  for (; at && heap->items[(at - 1) / 2] > key; at = (at - 1) / 2)
    heap->items[at] = heap->items[(at - 1) / 2];
  heap->items[at] = key;
}

static inline uint64_t heap_pop(Heap *heap) {
  uint64_t least = heap->items[0], last = heap->items[--heap->count];
  size_t at = 0;
  for (size_t child; (child = 2 * at + 1) < heap->count; at = child) {
    if (child + 1 < heap->count && heap->items[child + 1] < heap->items[child]) child++;
    if (last <= heap->items[child]) break;
    heap->items[at] = heap->items[child];
  }
  heap->items[at] = last;
  return least;
}
