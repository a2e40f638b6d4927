#include "mapping.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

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

aotpack_status map_file(const char *path, Mapping *mapping, aotpack_error *error) {
  int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // a pipe would wait for ever
  if (descriptor < 0) return unreadable(path, error);
  aotpack_status status = map_descriptor(descriptor, path, mapping, error);
  close(descriptor);
  return status;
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
