// Mapped files, and anonymous mappings whose pages are committed only when touched.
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
  int64_t known_change;  // the last ctime at which the checksum was right
} WatchedFile;

aotpack_status watch_file(const char *path, uint64_t checksum, WatchedFile *file,
                          aotpack_error *error);

// One fstat, plus a checksum if the file's ctime has changed.
bool was_overwritten(WatchedFile *file);

void unwatch(WatchedFile *file);

// Makes room for `size` bytes. If it has to grow, the contents are lost.
bool reserve(Mapping *mapping, size_t size);

void unmap(Mapping *mapping);
