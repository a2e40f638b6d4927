// A file of named arrays, as run/sections.py writes it. The arrays are used in place.
#pragma once

#include <string.h>

#include "base/status.h"

#define ARRAY(type)    \
  struct {             \
    const type *items; \
    size_t count;      \
  }

// Fills in an ARRAY. It is empty if the file has no such section.
#define READ_SECTION(sections, name, array) \
  ((array).items = find_section(sections, name, sizeof *(array).items, &(array).count))

#define IS_TERMINATED(characters) (memchr(characters, 0, sizeof(characters)) != NULL)

typedef struct Sections Sections;  // free() releases it

// Checks the version, the checksum, and that each section lies within the file.
aotpack_status load_sections(const char *path, Sections **sections, aotpack_error *error);

// The same for a file that is in memory. `path` is only for messages.
aotpack_status copy_sections(const uint8_t *file, size_t size, const char *path,
                             Sections **sections, aotpack_error *error);

const void *find_section(const Sections *sections, const char *name, size_t item_bytes,
                         size_t *count);

// The section's one record, or NULL.
const void *find_record(const Sections *sections, const char *name, size_t bytes);

aotpack_status damaged(const char *path, const char *reason, aotpack_error *error);
