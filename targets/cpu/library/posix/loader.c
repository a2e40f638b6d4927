#include <dlfcn.h>

#include "code.h"

aotpack_status open_code(const Description *d, const VariantRecord *variant, Code **code,
                         aotpack_error *error) {
  if ((*code = dlopen(path_of(d, variant->file.path).text, RTLD_NOW | RTLD_LOCAL)))
    return AOTPACK_OK;
  return fail(error, AOTPACK_UNREADABLE, "cannot load the model's code: %s", dlerror());
}

void *find_function(Code *code, const char *name) { return dlsym(code, name); }

void close_code(Code *code) { dlclose(code); }
