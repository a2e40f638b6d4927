#include "words.h"

enum { LONG_S = 0x17f };

static bool is_newline(uint32_t character) { return character == '\r' || character == '\n'; }

static uint32_t letter_at(Text text, size_t at, bool any_case) {
  uint32_t character = at < text.count ? text.items[at] : 0;
  if (!any_case) return character;
  if (character == LONG_S) return 's';
  return character >= 'A' && character <= 'Z' ? character - 'A' + 'a' : character;
}

static size_t contraction(Text text, bool any_case) {
  if (text.items[0] != '\'') return 0;
  uint32_t first = letter_at(text, 1, any_case), second = letter_at(text, 2, any_case);
  if (first == 's' || first == 't' || first == 'm' || first == 'd') return 2;
  if ((first == 'r' || first == 'v') && second == 'e') return 3;
  return first == 'l' && second == 'l' ? 3 : 0;
}

static size_t end_of_run(const Unicode *unicode, Text text, size_t at, Kind kind) {
  while (at < text.count && kind_of(unicode, text.items[at]) == kind) at++;
  return at;
}

// The last of several spaces is left to the word that follows.
static size_t spaces(Text text, size_t run) { return run > 1 && run < text.count ? run - 1 : run; }

size_t gpt2_word(const Unicode *unicode, Text text) {
  size_t end = contraction(text, false);
  if (end) return end;
  size_t start = text.items[0] == ' ' && text.count > 1;
  Kind kind = kind_of(unicode, text.items[start]);
  end = end_of_run(unicode, text, start, kind);
  return kind == SPACE ? spaces(text, end) : end;
}

size_t gpt4_word(const Unicode *unicode, Text text, size_t longest_number) {
  size_t end = contraction(text, true);
  if (end) return end;
  Kind first = kind_of(unicode, text.items[0]);
  Kind second = text.count > 1 ? kind_of(unicode, text.items[1]) : SPACE;
  if (first == NUMBER) {
    if (text.count > longest_number) text.count = longest_number;
    return end_of_run(unicode, text, 1, NUMBER);
  }
  if (first == LETTER || (second == LETTER && !is_newline(text.items[0])))
    return end_of_run(unicode, text, 1, LETTER);
  if (first == OTHER || (second == OTHER && text.items[0] == ' ')) {
    end = end_of_run(unicode, text, 1, OTHER);
    while (end < text.count && is_newline(text.items[end])) end++;
    return end;
  }
  size_t run = end_of_run(unicode, text, 1, SPACE);
  for (end = run; end; end--)
    if (is_newline(text.items[end - 1])) return end;
  return spaces(text, run);
}
