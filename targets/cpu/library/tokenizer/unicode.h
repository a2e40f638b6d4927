// Character classes, NFD and NFC, from the tables of build/tables/unicode.py.
#pragma once

#include "base/list.h"
#include "sections.h"

typedef struct {
  const uint32_t *items;
  size_t count;
} Text;

// The bit above a code point marks a user's own words. Normalizers hand it on.
enum { CODE_POINT = (1 << 21) - 1, LITERAL = 1 << 21 };

// Runs of code points: each one's start, above 11 bits that mean what the table's reader says.
typedef Text Classes;

typedef struct {
  uint32_t character, parts[4];  // fully decomposed, then zeros
} Decomposition;

typedef struct {
  uint32_t first, second, composed;
} Composition;

typedef struct {
  ARRAY(Decomposition) decompositions;
  ARRAY(Composition) compositions;
} Unicode;

typedef enum { OTHER, LETTER, NUMBER, SPACE } Kind;

uint32_t class_of(Classes classes, uint32_t character);

static inline Kind kind_of(Classes classes, uint32_t character) {
  return class_of(classes, character) & 3;
}

// Fills an empty list.
void normalize_nfd(const Unicode *unicode, Classes combining, Text text, CodePoints *normalized);
void normalize_nfc(const Unicode *unicode, Classes combining, Text text, CodePoints *normalized);

static inline Text slice(Text text, size_t start, size_t end) {
  return (Text){text.items + start, end - start};
}

static inline bool starts_with(Text text, Text start) {
  if (start.count > text.count) return false;
  for (size_t i = 0; i < start.count; i++)
    if ((text.items[i] & CODE_POINT) != start.items[i]) return false;
  return true;
}
