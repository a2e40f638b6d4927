// Finds stop strings in streamed text, as runtime/outputs/stop_strings.py does.
#pragma once

#include "base/list.h"
#include "base/status.h"
#include "base/substring.h"

enum { MAX_STOPS = 64, MAX_STOP_BYTES = 1024 };

typedef struct {
  Substring stops[MAX_STOPS];
  size_t count;
  bool found;
  Bytes held;    // a tail that could be the start of a stop string
  Bytes passed;  // what the last push let through, and a NUL
} StopStrings;

// The strings stay the caller's.
aotpack_status read_stop_strings(StopStrings *stops, const char *const *given, size_t count,
                                 aotpack_error *error);

// Takes whole characters. With `is_last`, nothing is held back. False if memory ran out.
bool push_text(StopStrings *stops, const uint8_t *text, size_t size, bool is_last);

void free_stop_strings(StopStrings *stops);
