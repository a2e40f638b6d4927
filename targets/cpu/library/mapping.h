// Mapped files, and zeroed memory that is taken from the system only as it is touched.
#pragma once

#include <stdbool.h>

#include "status.h"

typedef struct {
  uint8_t *data;
  size_t size;
} Mapping;

aotpack_status map_file(const char *path, Mapping *mapping, aotpack_error *error);

// A mapped file that others may write to while it is in use.
typedef struct {
  Mapping mapping;
  int descriptor;  // open while there is a mapping
  uint64_t checksum;
  int64_t known_change;  // when the file last changed, as far as it has been checked
} WatchedFile;

aotpack_status watch_file(const char *path, uint64_t checksum, WatchedFile *file,
                          aotpack_error *error);

// Quick, unless something has been done to the file.
bool was_overwritten(WatchedFile *file);

void unwatch(WatchedFile *file);

// Makes room for `size` bytes. If it has to grow, the contents are lost.
bool reserve(Mapping *mapping, size_t size);

void unmap(Mapping *mapping);
