#include "tokenizer/normalizers.h"

#include "base/lower_bound.h"

enum { ITSELF = 0x110000 };

void append_text(CodePoints *list, Text text, uint32_t literal) {
  for (size_t i = 0; i < text.count; i++) APPEND(list, (text.items[i] & CODE_POINT) | literal);
}

void map_characters(Text table, size_t runs, Text text, CodePoints *mapped) {
  for (size_t at = 0; at < text.count; at++) {
    uint32_t character = text.items[at] & CODE_POINT, literal = text.items[at] & LITERAL;
    size_t after = LOWER_BOUND(i, runs, table.items[2 * i] <= character);
    if (!after) continue;
    size_t start = table.items[2 * after - 1], end = table.items[2 * after + 1];
    for (size_t i = start; i < end && end <= table.count; i++)
      APPEND(mapped, (table.items[i] < ITSELF ? table.items[i] : character) | literal);
  }
}

void replace_pattern(Text pattern, bool repeats, Text replacement, Text text,
                     CodePoints *replaced) {
  Text last = slice(pattern, pattern.count - 1, pattern.count);
  for (size_t at = 0; at < text.count;) {
    if (!starts_with(slice(text, at, text.count), pattern)) {
      APPEND(replaced, text.items[at]);
      at++;
      continue;
    }
    size_t end = at + pattern.count;
    while (repeats && starts_with(slice(text, end, text.count), last)) end++;
    uint32_t literal = 0;
    while (at < end) literal |= text.items[at++] & LITERAL;
    append_text(replaced, replacement, literal);
  }
}
