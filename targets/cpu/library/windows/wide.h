// Windows takes paths, and gives its errors, in UTF-16.
#pragma once

#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include "base/status.h"

typedef struct {
  wchar_t text[MAX_PATH_BYTES];
} WidePath;

aotpack_status widen(const char *path, WidePath *wide, aotpack_error *error);

// Fails with the system's words for its last error.
aotpack_status unreadable(const char *path, aotpack_error *error);
