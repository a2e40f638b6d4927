#include "tokenizer/words.h"

enum { LONG_S = 0x17f };
enum { UPPER = 4, LOWER = 8 };  // in a class, above its kind

static bool is_newline(uint32_t character) { return character == '\r' || character == '\n'; }

static uint32_t letter_at(Text text, size_t at, bool any_case) {
  uint32_t character = at < text.count ? text.items[at] : 0;
  if (!any_case) return character;
  if (character == LONG_S) return 's';
  return character >= 'A' && character <= 'Z' ? character - 'A' + 'a' : character;
}

static size_t contraction(Text text, bool any_case) {
  if (letter_at(text, 0, false) != '\'') return 0;
  uint32_t first = letter_at(text, 1, any_case), second = letter_at(text, 2, any_case);
  if (first == 's' || first == 't' || first == 'm' || first == 'd') return 2;
  if ((first == 'r' || first == 'v') && second == 'e') return 3;
  return first == 'l' && second == 'l' ? 3 : 0;
}

static size_t end_of_run(Classes classes, Text text, size_t at, Kind kind) {
  while (at < text.count && kind_of(classes, text.items[at]) == kind) at++;
  return at;
}

// The last of several spaces is left to the word that follows.
static size_t spaces(Text text, size_t run) { return run > 1 && run < text.count ? run - 1 : run; }

size_t gpt2_word(Classes classes, Text text) {
  size_t end = contraction(text, false);
  if (end) return end;
  size_t start = text.items[0] == ' ' && text.count > 1;
  Kind kind = kind_of(classes, text.items[start]);
  end = end_of_run(classes, text, start, kind);
  return kind == SPACE ? spaces(text, end) : end;
}

static Kind kind_at(Classes classes, Text text, size_t at) {
  return at < text.count ? kind_of(classes, text.items[at]) : SPACE;
}

// A number, or punctuation and the line ends after it, or spaces.
static size_t other_word(Classes classes, Text text, size_t longest_number, bool takes_slashes) {
  Kind first = kind_at(classes, text, 0);
  if (first == NUMBER) {
    if (text.count > longest_number) text.count = longest_number;
    return end_of_run(classes, text, 1, NUMBER);
  }
  if (first == OTHER || (kind_at(classes, text, 1) == OTHER && text.items[0] == ' ')) {
    size_t end = end_of_run(classes, text, 1, OTHER);
    while (end < text.count &&
           (is_newline(text.items[end]) || (takes_slashes && text.items[end] == '/')))
      end++;
    return end;
  }
  size_t run = end_of_run(classes, text, 1, SPACE);
  for (size_t end = run; end; end--)
    if (is_newline(text.items[end - 1])) return end;
  return spaces(text, run);
}

// Whether the first character may go before a word's letters.
static bool may_lead(Classes classes, Text text) {
  Kind first = kind_at(classes, text, 0);
  return first != LETTER && first != NUMBER && !is_newline(text.items[0]);
}

size_t gpt4_word(Classes classes, Text text, size_t longest_number) {
  size_t end = contraction(text, true);
  if (end) return end;
  if (kind_at(classes, text, may_lead(classes, text)) == LETTER)
    return end_of_run(classes, text, 1, LETTER);
  return other_word(classes, text, longest_number, false);
}

static size_t end_of_case(Classes classes, Text text, size_t at, uint32_t bit) {
  while (at < text.count && class_of(classes, text.items[at]) & bit) at++;
  return at;
}

// Where U*L+ ends, or 0. A letter with no case is both, so the first run may have to give one back.
static size_t end_of_lower(Classes classes, Text text, size_t start) {
  size_t upper_end = end_of_case(classes, text, start, UPPER);
  size_t end = end_of_case(classes, text, upper_end, LOWER);
  while (end > start && !(class_of(classes, text.items[end - 1]) & LOWER)) end--;
  return end > start ? end : 0;
}

size_t cased_word(Classes classes, Text text, size_t longest_number, bool has_contractions) {
  size_t start = may_lead(classes, text), end = end_of_lower(classes, text, start);
  if (!end && start) end = end_of_lower(classes, text, 0);  // a mark is a letter here too
  if (!end && (end = end_of_case(classes, text, start, UPPER)) == start)
    return other_word(classes, text, longest_number, true);
  return end + (has_contractions ? contraction(slice(text, end, text.count), true) : 0);
}
