// Mapped files, and anonymous mappings whose pages take memory only when touched.
// posix/ and windows/ each implement this. Paths are UTF-8.
#pragma once

#include <stdbool.h>

#include "base/status.h"

typedef struct {
  uint8_t *data;
  size_t size;
  // Only Windows needs these.
  size_t committed;
  bool is_view;  // of a file
} Mapping;

// Makes the path absolute, and checks that it is a folder.
aotpack_status resolve_folder(const char *folder, char resolved[MAX_PATH_BYTES],
                              aotpack_error *error);

static inline aotpack_status not_a_folder(const char *path, aotpack_error *error) {
  return fail(error, AOTPACK_UNREADABLE,
              "%s is not a folder. Give the one that `aotpack unpack` makes from a package.", path);
}

aotpack_status map_file(const char *path, Mapping *mapping, aotpack_error *error);

// Mapped bytes of a file that others may try to write to while it is in use.
typedef struct {
  const uint8_t *data;
  size_t size;
  uint64_t checksum;  // of those bytes; the caller sets it
  Mapping mapping;    // the pages around them
  bool is_open;
  intptr_t descriptor;
  uint64_t end;          // of the mapping, in the file
  int64_t known_change;  // the last ctime at which the checksum was right
} WatchedFile;

aotpack_status watch_file(const char *path, WatchedFile *file, aotpack_error *error);

// For a static library, so not on Windows. It keeps a descriptor of its own.
aotpack_status watch_range(int descriptor, uint64_t offset, uint64_t length, const char *name,
                           WatchedFile *file, aotpack_error *error);

// At most one fstat, plus a checksum if the file's ctime has changed.
bool was_overwritten(WatchedFile *file);

void unwatch(WatchedFile *file);

// Makes room for `size` bytes, of which the first `needed` may be used until the next call.
// Windows counts those against its commit limit. If it has to grow, the contents are lost.
bool reserve_prefix(Mapping *mapping, size_t size, size_t needed);

static inline bool reserve(Mapping *mapping, size_t size) {
  return reserve_prefix(mapping, size, size);
}

void unmap(Mapping *mapping);
