#include "sections.h"

#include <stdlib.h>

#include "base/checksum.h"
#include "mapping.h"

enum { VERSION = 1, ALIGNMENT = 8 };

typedef struct {
  char name[24];
  uint64_t offset, bytes;
} Entry;

struct Sections {
  char magic[8];
  uint32_t version, count;
  uint64_t checksum;  // of all that follows
  Entry entries[];
};

aotpack_status damaged(const char *path, const char *reason, aotpack_error *error) {
  return fail(error, AOTPACK_DAMAGED, "%s is damaged: %s. Copy or unpack it again.", path, reason);
}

static aotpack_status check(const Sections *file, size_t size, const char *path,
                            aotpack_error *error) {
  if (memcmp(file->magic, "aotpack", sizeof file->magic))
    return damaged(path, "it has no header", error);
  if (file->version != VERSION)
    return fail(error, AOTPACK_UNSUPPORTED,
                "%s has version %u, and this library reads version %d. Use the library that was "
                "unpacked with it.",
                path, file->version, VERSION);
  if (checksum((const uint8_t *)file->entries, size - sizeof *file) != file->checksum)
    return damaged(path, "its checksum is wrong", error);
  if (file->count > (size - sizeof *file) / sizeof(Entry))
    return damaged(path, "it is too short for its sections", error);
  for (const Entry *entry = file->entries; entry < file->entries + file->count; entry++)
    if (!IS_TERMINATED(entry->name) || entry->offset % ALIGNMENT || entry->offset > size ||
        entry->bytes > size - entry->offset)
      return damaged(path, "a section is out of place", error);
  return AOTPACK_OK;
}

// The file is copied, so that what has been checked cannot change.
aotpack_status copy_sections(const uint8_t *file, size_t size, const char *path,
                             Sections **sections, aotpack_error *error) {
  if (size < sizeof **sections) return damaged(path, "it has no header", error);
  if (!(*sections = malloc(size))) return out_of_memory(error);
  return check(memcpy(*sections, file, size), size, path, error);
}

aotpack_status load_sections(const char *path, Sections **sections, aotpack_error *error) {
  Mapping file;
  TRY(map_file(path, &file, error));
  aotpack_status status = copy_sections(file.data, file.size, path, sections, error);
  unmap(&file);
  return status;
}

const void *find_section(const Sections *sections, const char *name, size_t item_bytes,
                         size_t *count) {
  for (size_t i = 0; i < sections->count; i++) {
    const Entry *entry = &sections->entries[i];
    if (strcmp(entry->name, name)) continue;
    *count = entry->bytes / item_bytes;
    return (const char *)sections + entry->offset;
  }
  *count = 0;
  return sections;
}

const void *find_record(const Sections *sections, const char *name, size_t bytes) {
  size_t count;
  const void *record = find_section(sections, name, bytes, &count);
  return count ? record : NULL;
}
