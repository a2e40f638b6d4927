#include "wide.h"

#include <string.h>

aotpack_status widen(const char *path, WidePath *wide, aotpack_error *error) {
  if (strlen(path) >= MAX_PATH_BYTES)
    return fail(error, AOTPACK_UNREADABLE, "a path is over %d bytes", MAX_PATH_BYTES - 1);
  if (!MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, wide->text, MAX_PATH_BYTES))
    return fail(error, AOTPACK_INVALID_ARGUMENT, "the path is not UTF-8");
  // LoadLibrary, and any path that begins with \\?\, take only backslashes.
  for (wchar_t *at = wide->text; *at; at++)
    if (*at == '/') *at = '\\';
  return AOTPACK_OK;
}

aotpack_status unreadable(const char *path, aotpack_error *error) {
  enum { LONGEST = 256 };
  const DWORD code = GetLastError(), on_one_line = FORMAT_MESSAGE_MAX_WIDTH_MASK;
  wchar_t wide[LONGEST] = {};
  FormatMessageW(FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS | on_one_line, NULL,
                 code, 0, wide, LONGEST, NULL);
  char reason[3 * LONGEST] = {};
  WideCharToMultiByte(CP_UTF8, 0, wide, -1, reason, sizeof reason, NULL, NULL);
  bool lacks_memory = code == ERROR_NOT_ENOUGH_MEMORY || code == ERROR_COMMITMENT_LIMIT;
  return fail(error, lacks_memory ? AOTPACK_OUT_OF_MEMORY : AOTPACK_UNREADABLE,
              "cannot read %s: %s(error %lu)", path, reason, code);
}
