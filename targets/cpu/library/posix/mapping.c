#include "mapping.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/checksum.h"

static aotpack_status unreadable(const char *path, aotpack_error *error) {
  aotpack_status status = errno == ENOMEM ? AOTPACK_OUT_OF_MEMORY : AOTPACK_UNREADABLE;
  return fail(error, status, "cannot read %s: %s", path, strerror(errno));
}

_Static_assert(PATH_MAX <= MAX_PATH_BYTES, "realpath's result fits");

aotpack_status resolve_folder(const char *folder, char resolved[MAX_PATH_BYTES],
                              aotpack_error *error) {
  struct stat found;
  if (!realpath(folder, resolved) || stat(resolved, &found)) return unreadable(folder, error);
  return S_ISDIR(found.st_mode) ? AOTPACK_OK : not_a_folder(folder, error);
}

static int64_t change_time(const struct stat *status) {
#ifdef __APPLE__
  struct timespec changed = status->st_ctimespec;
#else
  struct timespec changed = status->st_ctim;
#endif
  return changed.tv_sec * INT64_C(1000000000) + changed.tv_nsec;
}

// Maps `*length` bytes of the descriptor's file, or with NULL all of it.
static aotpack_status map_range(WatchedFile *file, uint64_t offset, const uint64_t *length,
                                const char *path, aotpack_error *error) {
  struct stat opened;
  if (fstat(file->descriptor, &opened)) return unreadable(path, error);
  if (!S_ISREG(opened.st_mode)) return fail(error, AOTPACK_UNREADABLE, "%s is not a file", path);
  uint64_t file_size = opened.st_size, size = length ? *length : file_size;
  if (!size) return fail(error, AOTPACK_DAMAGED, "%s is empty", path);
  if (offset > file_size || size > file_size - offset)
    return fail(error, AOTPACK_INVALID_ARGUMENT, "%s runs past the end of its file", path);
  size_t lead = offset % sysconf(_SC_PAGESIZE);
  uint8_t *pages = mmap(NULL, lead + size, PROT_READ, MAP_PRIVATE, file->descriptor, offset - lead);
  if (pages == MAP_FAILED) return unreadable(path, error);
  file->mapping = (Mapping){.data = pages, .size = lead + size};
  file->data = pages + lead;
  file->size = size;
  file->end = offset + size;
  file->known_change = change_time(&opened);
  return AOTPACK_OK;
}

// It takes the descriptor over, or reports why there is none.
static aotpack_status watch(int descriptor, uint64_t offset, const uint64_t *length,
                            const char *path, WatchedFile *file, aotpack_error *error) {
  if (descriptor < 0) return unreadable(path, error);
  *file = (WatchedFile){.is_open = true, .descriptor = descriptor};
  aotpack_status status = map_range(file, offset, length, path, error);
  if (status != AOTPACK_OK) unwatch(file);
  return status;
}

aotpack_status watch_file(const char *path, WatchedFile *file, aotpack_error *error) {
  int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // a FIFO would block for ever
  return watch(descriptor, 0, NULL, path, file, error);
}

aotpack_status watch_range(int descriptor, uint64_t offset, uint64_t length, const char *name,
                           WatchedFile *file, aotpack_error *error) {
  return watch(fcntl(descriptor, F_DUPFD_CLOEXEC, 0), offset, &length, name, file, error);
}

aotpack_status map_file(const char *path, Mapping *mapping, aotpack_error *error) {
  WatchedFile file;
  TRY(watch_file(path, &file, error));
  close(file.descriptor);
  *mapping = file.mapping;
  return AOTPACK_OK;
}

bool was_overwritten(WatchedFile *file) {
  if (!file->is_open) return false;
  struct stat now;
  // Reading a mapping past the file's end raises SIGBUS.
  if (fstat(file->descriptor, &now) || (uint64_t)now.st_size < file->end) return true;
  if (change_time(&now) == file->known_change) return false;
  // ctime changes when a write begins, so a recent write may not have finished.
  bool has_settled = llabs(time(NULL) - now.st_ctime) > 1;
  // A rename or a chmod changes only the time, so the checksum decides.
  if (checksum(file->data, file->size) != file->checksum) return true;
  if (has_settled) file->known_change = change_time(&now);
  return false;
}

void unwatch(WatchedFile *file) {
  if (file->is_open) close(file->descriptor);
  unmap(&file->mapping);
  *file = (WatchedFile){};
}

bool reserve_prefix(Mapping *mapping, size_t size, size_t needed) {
  (void)needed;
  if (size <= mapping->size) return true;
  unmap(mapping);
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (data == MAP_FAILED) return false;
#ifdef MADV_HUGEPAGE
  madvise(data, size, MADV_HUGEPAGE);
#endif
  *mapping = (Mapping){.data = data, .size = size};
  return true;
}

void unmap(Mapping *mapping) {
  if (mapping->data) munmap(mapping->data, mapping->size);
  *mapping = (Mapping){};
}
