#include "base/substring.h"

#include "base/utf8.h"

static int32_t first_character(const char *start, const char *end, size_t *used) {
  return utf8_decode((const uint8_t *)start, end - start, used);
}

bool is_utf8(Substring text) {
  for (size_t used; text.start < text.end; text.start += used)
    if (first_character(text.start, text.end, &used) < 0) return false;
  return true;
}

// Python's whitespace is Unicode's, and the four separators from U+001C.
static bool is_stripped(int32_t c, Strip strip) {
  if (strip != STRIP_WHITESPACE) return strip == STRIP_NEWLINES && c == '\n';
  return (c >= '\t' && c <= '\r') || (c >= 0x1c && c <= ' ') || c == 0x85 || c == 0xa0 ||
         c == 0x1680 || (c >= 0x2000 && c <= 0x200a) || c == 0x2028 || c == 0x2029 || c == 0x202f ||
         c == 0x205f || c == 0x3000;
}

Substring stripped(Substring text, Strip left, Strip right) {
  size_t used;
  while (text.start < text.end && is_stripped(first_character(text.start, text.end, &used), left))
    text.start += used;
  while (text.start < text.end) {
    const char *last = text.end - 1;
    while (last > text.start && (*last & 0xc0) == 0x80) last--;
    if (!is_stripped(first_character(last, text.end, &used), right)) break;
    text.end = last;
  }
  return text;
}

Substring after_last(Substring text, const char *separator) {
  size_t size = strlen(separator);
  for (const char *found; size && (found = strstr(text.start, separator));) {
    if (found + size > text.end) break;
    text.start = found + size;
  }
  return text;
}
