#include "tokenizer/unicode.h"

#include "base/heap.h"
#include "base/lower_bound.h"

enum { COMBINING_SHIFT = 3, START_SHIFT = 11 };

// A Hangul syllable is a leading consonant, a vowel and perhaps a trailing consonant.
enum { FIRST_SYLLABLE = 0xac00, FIRST_LEAD = 0x1100, FIRST_VOWEL = 0x1161, NO_TRAIL = 0x11a7 };
enum { LEADS = 19, VOWELS = 21, TRAILS = 28, SYLLABLES = LEADS * VOWELS * TRAILS };

uint32_t class_of(Classes classes, uint32_t character) {
  const uint32_t *runs = classes.items;
  size_t after = LOWER_BOUND(i, classes.count, runs[i] >> START_SHIFT <= (character & CODE_POINT));
  return after ? runs[after - 1] % (1 << START_SHIFT) : 0;
}

static uint32_t combining_class(Classes classes, uint32_t character) {
  return class_of(classes, character) >> COMBINING_SHIFT;
}

static void decompose(const Unicode *unicode, uint32_t marked, CodePoints *parts) {
  uint32_t character = marked & CODE_POINT, literal = marked & LITERAL;
  uint32_t syllable = character - FIRST_SYLLABLE;
  if (syllable < SYLLABLES) {
    APPEND(parts, (FIRST_LEAD + syllable / TRAILS / VOWELS) | literal);
    APPEND(parts, (FIRST_VOWEL + syllable / TRAILS % VOWELS) | literal);
    if (syllable % TRAILS) APPEND(parts, (NO_TRAIL + syllable % TRAILS) | literal);
    return;
  }
  const Decomposition *table = unicode->decompositions.items;
  size_t at = LOWER_BOUND(i, unicode->decompositions.count, table[i].character < character);
  if (at == unicode->decompositions.count || table[at].character != character) {
    APPEND(parts, marked);
    return;
  }
  for (int i = 0; i < 4 && table[at].parts[i]; i++)
    APPEND(parts, (table[at].parts[i] & CODE_POINT) | literal);
}

// Canonical ordering: sorts combining marks by class. The position in the key makes it stable.
static void order_marks(Classes combining, CodePoints *text) {
  Heap marks = {};
  for (size_t at = 0; at <= text->count; at++) {
    uint64_t class = at < text->count ? combining_class(combining, text->items[at]) : 0;
    if (class)
      heap_push(&marks, class << 56 | (uint64_t)at << 22 | text->items[at]);
    else
      for (size_t to = at - marks.count; to < at; to++)
        text->items[to] = heap_pop(&marks) & (LITERAL | CODE_POINT);
  }
  text->failed |= marks.failed;
  free(marks.items);
}

// Returns 0 if the pair does not compose.
static uint32_t composed(const Unicode *unicode, uint32_t first, uint32_t second) {
  uint32_t lead = first - FIRST_LEAD, vowel = second - FIRST_VOWEL;
  if (lead < LEADS && vowel < VOWELS) return FIRST_SYLLABLE + (lead * VOWELS + vowel) * TRAILS;
  uint32_t syllable = first - FIRST_SYLLABLE, trail = second - NO_TRAIL;
  if (syllable < SYLLABLES && syllable % TRAILS == 0 && trail && trail < TRAILS)
    return first + trail;
  const Composition *table = unicode->compositions.items;
  size_t count = unicode->compositions.count;
  size_t at = LOWER_BOUND(
      i, count, table[i].first < first || (table[i].first == first && table[i].second < second));
  bool found = at < count && table[at].first == first && table[at].second == second;
  return found ? table[at].composed & CODE_POINT : 0;
}

static void compose(const Unicode *unicode, Classes combining, CodePoints *text) {
  uint32_t *starter = NULL, last_class = 0;
  size_t kept = 0;
  for (size_t at = 0; at < text->count; at++) {
    uint32_t character = text->items[at], class = combining_class(combining, character);
    // A mark that was kept blocks a starter, and any mark of its own class.
    bool reaches = starter && (!last_class || last_class < class);
    uint32_t both = reaches ? composed(unicode, *starter & CODE_POINT, character & CODE_POINT) : 0;
    if (both) {
      *starter = both | ((*starter | character) & LITERAL);
      continue;
    }
    if (!class) starter = &text->items[kept];
    last_class = class;
    text->items[kept++] = character;
  }
  text->count = kept;
}

void normalize_nfd(const Unicode *unicode, Classes combining, Text text, CodePoints *normalized) {
  for (size_t i = 0; i < text.count; i++) decompose(unicode, text.items[i], normalized);
  order_marks(combining, normalized);
}

void normalize_nfc(const Unicode *unicode, Classes combining, Text text, CodePoints *normalized) {
  normalize_nfd(unicode, combining, text, normalized);
  compose(unicode, combining, normalized);
}
