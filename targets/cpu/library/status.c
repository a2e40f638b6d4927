#include "status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

aotpack_status fail(aotpack_error *error, aotpack_status status, const char *format, ...) {
  if (!error) return status;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(error->message, sizeof error->message, format, arguments);
  va_end(arguments);
  return status;
}

aotpack_status read_struct(const void *given, void *copy, size_t size, const char *name,
                           aotpack_error *error) {
  memset(copy, 0, size);
  if (!given) return AOTPACK_OK;
  uint32_t given_size = *(const uint32_t *)given;
  if (given_size < size)
    return fail(error, AOTPACK_INVALID_ARGUMENT, "%s.size is %u, and must be the struct's size",
                name, given_size);
  for (size_t i = size; i < given_size; i++)
    if (((const char *)given)[i])
      return fail(error, AOTPACK_UNSUPPORTED, "%s sets a field that this library is too old for",
                  name);
  memcpy(copy, given, size);
  return AOTPACK_OK;
}
