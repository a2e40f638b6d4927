#include "code.h"
#include "wide.h"

aotpack_status open_code(const Description *d, const VariantRecord *variant, Code **code,
                         aotpack_error *error) {
  Path path = path_of(d, variant->file.path);
  WidePath wide;
  TRY(widen(path.text, &wide, error));
  DWORD usual_mode;  // in which a damaged file brings up a dialog
  SetThreadErrorMode(SEM_FAILCRITICALERRORS, &usual_mode);
  *code = (Code *)LoadLibraryExW(wide.text, NULL, LOAD_LIBRARY_SEARCH_SYSTEM32);
  aotpack_status status = *code ? AOTPACK_OK : unreadable(path.text, error);
  SetThreadErrorMode(usual_mode, NULL);
  return status;
}

void *find_function(Code *code, const char *name) { return GetProcAddress((HMODULE)code, name); }

void close_code(Code *code) { FreeLibrary((HMODULE)code); }
