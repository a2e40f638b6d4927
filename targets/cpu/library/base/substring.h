// Parts of UTF-8 text, found and stripped as Python's str does it.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

typedef struct {
  const char *start, *end;
} Substring;

typedef enum { STRIP_NOTHING, STRIP_NEWLINES, STRIP_WHITESPACE } Strip;

static inline Substring whole(const char *text) { return (Substring){text, text + strlen(text)}; }

bool is_utf8(Substring text);

// The text must be valid.
Substring stripped(Substring text, Strip left, Strip right);

// As text.split(separator)[-1]. The text lies in one that ends in a NUL.
Substring after_last(Substring text, const char *separator);
