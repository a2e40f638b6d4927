#include "mapping.h"

#include "wide.h"

aotpack_status resolve_folder(const char *folder, char resolved[MAX_PATH_BYTES],
                              aotpack_error *error) {
  WidePath given, full;
  TRY(widen(folder, &given, error));
  DWORD attributes = GetFileAttributesW(given.text);
  if (attributes == INVALID_FILE_ATTRIBUTES) return unreadable(folder, error);
  if (!(attributes & FILE_ATTRIBUTE_DIRECTORY)) return not_a_folder(folder, error);
  DWORD length = GetFullPathNameW(given.text, MAX_PATH_BYTES, full.text, NULL);
  if (!length) return unreadable(folder, error);
  if (length >= MAX_PATH_BYTES ||
      !WideCharToMultiByte(CP_UTF8, 0, full.text, -1, resolved, MAX_PATH_BYTES, NULL, NULL))
    return fail(error, AOTPACK_UNREADABLE, "a path is over %d bytes", MAX_PATH_BYTES - 1);
  return AOTPACK_OK;
}

static aotpack_status map_handle(HANDLE file, const char *path, Mapping *mapping,
                                 aotpack_error *error) {
  LARGE_INTEGER size;
  if (!GetFileSizeEx(file, &size)) return unreadable(path, error);
  if (!size.QuadPart) return fail(error, AOTPACK_DAMAGED, "%s is empty", path);
  HANDLE section = CreateFileMappingW(file, NULL, PAGE_READONLY, 0, 0, NULL);
  if (!section) return unreadable(path, error);
  void *data = MapViewOfFile(section, FILE_MAP_READ, 0, 0, 0);
  aotpack_status status = data ? AOTPACK_OK : unreadable(path, error);
  CloseHandle(section);
  if (data) *mapping = (Mapping){.data = data, .size = size.QuadPart, .is_view = true};
  return status;
}

// While the file is open like this, the system lets nobody write to it.
aotpack_status watch_file(const char *path, WatchedFile *file, aotpack_error *error) {
  WidePath wide;
  TRY(widen(path, &wide, error));
  HANDLE handle = CreateFileW(wide.text, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL,
                              OPEN_EXISTING, FILE_ATTRIBUTE_NORMAL, NULL);
  if (handle == INVALID_HANDLE_VALUE) return unreadable(path, error);
  *file = (WatchedFile){.is_open = true, .descriptor = (intptr_t)handle};
  aotpack_status status = map_handle(handle, path, &file->mapping, error);
  file->data = file->mapping.data;
  file->size = file->mapping.size;
  if (status != AOTPACK_OK) unwatch(file);
  return status;
}

aotpack_status map_file(const char *path, Mapping *mapping, aotpack_error *error) {
  WatchedFile file;
  TRY(watch_file(path, &file, error));
  CloseHandle((HANDLE)file.descriptor);
  *mapping = file.mapping;
  return AOTPACK_OK;
}

bool was_overwritten(WatchedFile *file) {
  (void)file;
  return false;
}

void unwatch(WatchedFile *file) {
  unmap(&file->mapping);
  if (file->is_open) CloseHandle((HANDLE)file->descriptor);
  *file = (WatchedFile){};
}

bool reserve_prefix(Mapping *mapping, size_t size, size_t needed) {
  if (size > mapping->size) {
    unmap(mapping);
    void *data = VirtualAlloc(NULL, size, MEM_RESERVE, PAGE_READWRITE);
    if (!data) return false;
    *mapping = (Mapping){.data = data, .size = size};
  }
  if (needed <= mapping->committed) return true;
  uint8_t *more = mapping->data + mapping->committed;
  if (!VirtualAlloc(more, needed - mapping->committed, MEM_COMMIT, PAGE_READWRITE)) return false;
  mapping->committed = needed;
  return true;
}

void unmap(Mapping *mapping) {
  if (mapping->is_view)
    UnmapViewOfFile(mapping->data);
  else if (mapping->data)
    VirtualFree(mapping->data, 0, MEM_RELEASE);
  *mapping = (Mapping){};
}
