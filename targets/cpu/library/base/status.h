// Functions that can fail return a status, and leave the message in `error`.
#pragma once

#include "aotpack.h"

enum { MAX_PATH_BYTES = 4096 };  // with the NUL

#define TRY(call)                              \
  do {                                         \
    aotpack_status status_ = (call);           \
    if (status_ != AOTPACK_OK) return status_; \
  } while (0)

// Returns `status`.
__attribute__((format(printf, 3, 4))) aotpack_status fail(aotpack_error *error,
                                                          aotpack_status status, const char *format,
                                                          ...);

static inline aotpack_status out_of_memory(aotpack_error *error) {
  return fail(error, AOTPACK_OUT_OF_MEMORY, "out of memory");
}

aotpack_status refuse_new_field(const char *name, aotpack_error *error);

// Copies a caller's struct. It may be NULL, or from another aotpack.h, and so end anywhere from
// `least_size` on.
aotpack_status read_struct(const void *given, void *copy, size_t least_size, size_t size,
                           const char *name, aotpack_error *error);

// An item of a caller's array of such structs, whose first gives the size of all.
static inline const void *item_of(const void *array, size_t index) {
  return (const char *)array + index * *(const uint32_t *)array;
}
