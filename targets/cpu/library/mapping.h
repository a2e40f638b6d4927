// Mapped files, and zeroed memory that is taken from the system only as it is touched.
#pragma once

#include <stdbool.h>

#include "status.h"

typedef struct {
  uint8_t *data;
  size_t size;
} Mapping;

aotpack_status map_file(const char *path, Mapping *mapping, aotpack_error *error);

// Makes room for `size` bytes. If it has to grow, the contents are lost.
bool reserve(Mapping *mapping, size_t size);

void unmap(Mapping *mapping);
