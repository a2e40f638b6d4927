#include "mapping.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "checksum.h"

static aotpack_status unreadable(const char *path, aotpack_error *error) {
  aotpack_status status = errno == ENOMEM ? AOTPACK_OUT_OF_MEMORY : AOTPACK_UNREADABLE;
  return fail(error, status, "cannot read %s: %s", path, strerror(errno));
}

static aotpack_status map_descriptor(int descriptor, const char *path, Mapping *mapping,
                                     aotpack_error *error) {
  struct stat file;
  if (fstat(descriptor, &file)) return unreadable(path, error);
  if (!S_ISREG(file.st_mode)) return fail(error, AOTPACK_UNREADABLE, "%s is not a file", path);
  if (!file.st_size) return fail(error, AOTPACK_DAMAGED, "%s is empty", path);
  void *data = mmap(NULL, file.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (data == MAP_FAILED) return unreadable(path, error);
  *mapping = (Mapping){data, file.st_size};
  return AOTPACK_OK;
}

static int open_to_read(const char *path) {
  return open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // a FIFO would block for ever
}

aotpack_status map_file(const char *path, Mapping *mapping, aotpack_error *error) {
  int descriptor = open_to_read(path);
  if (descriptor < 0) return unreadable(path, error);
  aotpack_status status = map_descriptor(descriptor, path, mapping, error);
  close(descriptor);
  return status;
}

static int64_t change_time(const struct stat *status) {
#ifdef __APPLE__
  struct timespec changed = status->st_ctimespec;
#else
  struct timespec changed = status->st_ctim;
#endif
  return changed.tv_sec * INT64_C(1000000000) + changed.tv_nsec;
}

aotpack_status watch_file(const char *path, uint64_t checksum, WatchedFile *file,
                          aotpack_error *error) {
  *file = (WatchedFile){.descriptor = open_to_read(path), .checksum = checksum};
  if (file->descriptor < 0) return unreadable(path, error);
  struct stat opened;
  if (!fstat(file->descriptor, &opened)) file->known_change = change_time(&opened);
  aotpack_status status = map_descriptor(file->descriptor, path, &file->mapping, error);
  if (status != AOTPACK_OK) close(file->descriptor);
  return status;
}

bool was_overwritten(WatchedFile *file) {
  struct stat now;
  // Reading a mapping past the file's end raises SIGBUS.
  if (fstat(file->descriptor, &now) || (size_t)now.st_size < file->mapping.size) return true;
  if (change_time(&now) == file->known_change) return false;
  // ctime changes when a write begins, so a recent write may not have finished.
  bool has_settled = llabs(time(NULL) - now.st_ctime) > 1;
  // A rename or a chmod changes only the time, so the checksum decides.
  if (checksum(file->mapping.data, file->mapping.size) != file->checksum) return true;
  if (has_settled) file->known_change = change_time(&now);
  return false;
}

void unwatch(WatchedFile *file) {
  if (file->mapping.data) close(file->descriptor);
  unmap(&file->mapping);
}

bool reserve(Mapping *mapping, size_t size) {
  if (size <= mapping->size) return true;
  unmap(mapping);
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (data == MAP_FAILED) return false;
#ifdef MADV_HUGEPAGE
  madvise(data, size, MADV_HUGEPAGE);
#endif
  *mapping = (Mapping){data, size};
  return true;
}

void unmap(Mapping *mapping) {
  if (mapping->data) munmap(mapping->data, mapping->size);
  *mapping = (Mapping){};
}
