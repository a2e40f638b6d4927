// Character classes and NFC, from the tables of build/library_unicode.py.
#pragma once

#include "list.h"
#include "sections.h"

typedef struct {
  const uint32_t *items;
  size_t count;
} Text;

typedef struct {
  uint32_t character, parts[4];  // fully decomposed, then zeros
} Decomposition;

typedef struct {
  uint32_t first, second, composed;
} Composition;

typedef struct {
  // Ranges of code points. From the high bits down: start, combining class, digit, kind.
  ARRAY(uint32_t) classes;
  ARRAY(Decomposition) decompositions;
  ARRAY(Composition) compositions;
} Unicode;

typedef enum { OTHER, LETTER, NUMBER, SPACE } Kind;

Kind kind_of(const Unicode *unicode, uint32_t character);
bool is_digit(const Unicode *unicode, uint32_t character);

// Replaces the contents of `normalized`.
void normalize_nfc(const Unicode *unicode, Text text, CodePoints *normalized);

static inline Text slice(Text text, size_t start, size_t end) {
  return (Text){text.items + start, end - start};
}
