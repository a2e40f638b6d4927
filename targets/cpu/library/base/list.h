// Dynamic arrays. A failed allocation sets `failed` for good, so callers check only once.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#define LIST(type)          \
  struct {                  \
    type *items;            \
    size_t count, capacity; \
    bool failed;            \
  }

// Whether there is now room for `wanted` items.
#define MAKE_ROOM(list, wanted)                                                                    \
  ((wanted) <= (list)->capacity ||                                                                 \
   ((list)->items =                                                                                \
        grown((list)->items, sizeof *(list)->items, (wanted), &(list)->capacity, &(list)->failed), \
    !(list)->failed))

#define APPEND(list, item)                                                           \
  do {                                                                               \
    if (MAKE_ROOM(list, (list)->count + 1)) (list)->items[(list)->count++] = (item); \
  } while (0)

typedef LIST(int32_t) Tokens;
typedef LIST(uint32_t) CodePoints;
typedef LIST(uint8_t) Bytes;

static inline void *grown(void *items, size_t item_bytes, size_t wanted, size_t *capacity,
                          bool *failed) {
  size_t larger = wanted > 2 * *capacity ? wanted : 2 * *capacity;
  void *moved = *failed ? NULL : realloc(items, larger * item_bytes);
  *failed = !moved;
  if (moved) *capacity = larger;
  return moved ? moved : items;
}
