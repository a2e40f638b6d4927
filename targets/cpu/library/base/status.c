#include "base/status.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

enum { LONGEST_MESSAGE = 2 * MAX_PATH_BYTES + 1024 };

static bool continues_a_character(char byte) { return (byte & 0xc0) == 0x80; }

// A long path loses its middle, so that the reason after it stays, and no character is cut.
static void shorten(const char *whole, aotpack_error *error) {
  size_t length = strlen(whole), part = (sizeof error->message - sizeof "...") / 2;
  if (length < sizeof error->message) {
    strcpy(error->message, whole);
    return;
  }
  int head = part;
  const char *tail = whole + length - part;
  while (head && continues_a_character(whole[head])) head--;
  while (continues_a_character(*tail)) tail++;
  snprintf(error->message, sizeof error->message, "%.*s...%s", head, whole, tail);
}

aotpack_status fail(aotpack_error *error, aotpack_status status, const char *format, ...) {
  if (!error) return status;
  va_list arguments;
  va_start(arguments, format);
  char whole[LONGEST_MESSAGE];
  vsnprintf(whole, sizeof whole, format, arguments);
  va_end(arguments);
  shorten(whole, error);
  return status;
}

aotpack_status refuse_new_field(const char *name, aotpack_error *error) {
  return fail(error, AOTPACK_UNSUPPORTED, "%s sets a field that this library is too old for", name);
}

aotpack_status read_struct(const void *given, void *copy, size_t least_size, size_t size,
                           const char *name, aotpack_error *error) {
  memset(copy, 0, size);
  if (!given) return AOTPACK_OK;
  uint32_t given_size = *(const uint32_t *)given;
  if (given_size < least_size || given_size % alignof(void *))
    return fail(error, AOTPACK_INVALID_ARGUMENT, "%s.size is %u, and must be the struct's size",
                name, given_size);
  for (size_t i = size; i < given_size; i++)
    if (((const char *)given)[i]) return refuse_new_field(name, error);
  memcpy(copy, given, given_size < size ? given_size : size);
  return AOTPACK_OK;
}
