// Text and stop strings are both valid UTF-8, so bytes match only where whole characters do.
#include "generation/stop_strings.h"

static size_t size_of(Substring text) { return text.end - text.start; }

aotpack_status read_stop_strings(StopStrings *s, const char *const *given, size_t count,
                                 aotpack_error *error) {
  if (count > MAX_STOPS)
    return fail(error, AOTPACK_INVALID_ARGUMENT, "stop_count must be at most %d", MAX_STOPS);
  for (size_t i = 0; i < count; i++) {
    if (!given || !given[i])
      return fail(error, AOTPACK_INVALID_ARGUMENT, "stop and its strings must not be NULL");
    Substring stop = s->stops[s->count++] = whole(given[i]);
    if (!size_of(stop) || size_of(stop) > MAX_STOP_BYTES || !is_utf8(stop))
      return fail(error, AOTPACK_INVALID_ARGUMENT, "stop[%zu] must be from 1 to %d bytes of UTF-8",
                  i, MAX_STOP_BYTES);
  }
  return AOTPACK_OK;
}

// The size of the longest stop string that ends there, or 0.
static size_t match_ending_at(const StopStrings *s, size_t end) {
  size_t longest = 0;
  for (size_t i = 0; i < s->count; i++) {
    size_t size = size_of(s->stops[i]);
    if (size > longest && size <= end &&
        !memcmp(s->held.items + end - size, s->stops[i].start, size))
      longest = size;
  }
  return longest;
}

static bool could_begin_at(const StopStrings *s, size_t start) {
  size_t size = s->held.count - start;
  for (size_t i = 0; i < s->count; i++)
    if (size < size_of(s->stops[i]) && !memcmp(s->held.items + start, s->stops[i].start, size))
      return true;
  return false;
}

// How much of the held text may pass, of which `old` bytes hold no match.
static size_t passing_size(StopStrings *s, size_t old, bool is_last) {
  // The first to be completed wins, so that where tokens happen to end makes no difference.
  for (size_t end = old + 1; end <= s->held.count; end++) {
    size_t size = match_ending_at(s, end);
    if ((s->found = size)) return end - size;
  }
  size_t start = 0;
  while (start < s->held.count && (is_last || !could_begin_at(s, start))) start++;
  return start;
}

bool push_text(StopStrings *s, const uint8_t *text, size_t size, bool is_last) {
  size_t old = s->held.count;
  for (size_t i = 0; i < size; i++) APPEND(&s->held, text[i]);
  size_t passing = passing_size(s, old, is_last);
  s->passed.count = 0;
  for (size_t i = 0; i < passing; i++) APPEND(&s->passed, s->held.items[i]);
  APPEND(&s->passed, 0);
  s->held.count -= passing;
  if (passing) memmove(s->held.items, s->held.items + passing, s->held.count);
  return !s->held.failed && !s->passed.failed;
}

void free_stop_strings(StopStrings *s) {
  free(s->held.items);
  free(s->passed.items);
}
