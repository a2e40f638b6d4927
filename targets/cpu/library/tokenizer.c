// Splits off added tokens, then normalizes, pre-tokenizes and BPE-encodes the rest.
#include "tokenizer.h"

#include "lower_bound.h"
#include "utf8.h"
#include "words.h"

enum { MAX_TEXT_BYTES = 1 << 27 };  // so that positions fit 32 bits, even after normalizing
enum { LITERAL = 1 << 21 };         // set in the characters of a user's own words

typedef struct {
  const Tokenizer *tokenizer;
  Tokens *tokens;
  CodePoints text, normalized;
  Bytes word;
  BpeScratch scratch;
} Encoder;

typedef void Stage(Encoder *encoder, Text text);

static bool in_bounds(AddedTokens tokens, size_t characters) {
  for (const AddedToken *token = tokens.items; token < tokens.items + tokens.count; token++)
    if (!token->length || (size_t)token->start + token->length > characters) return false;
  return true;
}

aotpack_status load_tokenizer(Tokenizer *t, const char *path, aotpack_error *error) {
  TRY(load_sections(path, &t->sections, error));
  return read_tokenizer(t, path, error);
}

aotpack_status read_tokenizer(Tokenizer *t, const char *path, aotpack_error *error) {
  ARRAY(char) refusal;
  READ_SECTION(t->sections, "refusal", refusal);
  if (refusal.count && !refusal.items[refusal.count - 1]) {
    t->refusal = refusal.items;
    return AOTPACK_OK;
  }
  t->settings = find_record(t->sections, "settings", sizeof *t->settings);
  READ_SECTION(t->sections, "classes", t->unicode.classes);
  READ_SECTION(t->sections, "decompositions", t->unicode.decompositions);
  READ_SECTION(t->sections, "compositions", t->unicode.compositions);
  READ_SECTION(t->sections, "pieces", t->vocabulary.pieces);
  READ_SECTION(t->sections, "piece_starts", t->vocabulary.piece_starts);
  READ_SECTION(t->sections, "byte_tokens", t->vocabulary.byte_tokens);
  READ_SECTION(t->sections, "merges", t->vocabulary.merges);
  READ_SECTION(t->sections, "merged", t->vocabulary.merged);
  READ_SECTION(t->sections, "whole_words", t->vocabulary.whole_words);
  READ_SECTION(t->sections, "added", t->added);
  READ_SECTION(t->sections, "added_normalized", t->added_normalized);
  READ_SECTION(t->sections, "added_text", t->added_text);
  READ_SECTION(t->sections, "specials", t->specials);
  READ_SECTION(t->sections, "placeholders", t->placeholders);
  READ_SECTION(t->sections, "opening", t->opening);
  READ_SECTION(t->sections, "closing", t->closing);
  if (!t->settings || !is_valid(&t->vocabulary) || !in_bounds(t->added, t->added_text.count) ||
      !in_bounds(t->added_normalized, t->added_text.count))
    return damaged(path, "its tables disagree", error);
  return AOTPACK_OK;
}

static void encode_words(Encoder *encoder, Text text) {
  const Tokenizer *t = encoder->tokenizer;
  size_t longest_number = t->settings->longest_number;
  while (text.count) {
    size_t length = longest_number ? gpt4_word(&t->unicode, text, longest_number)
                                   : gpt2_word(&t->unicode, text);
    Bytes *word = &encoder->word;
    word->count = 0;
    for (size_t i = 0; i < length; i++) utf8_append(word, text.items[i]);
    if (word->failed) return;
    encode_word(&t->vocabulary, (Piece){word->items, word->count}, &encoder->scratch,
                encoder->tokens);
    text = slice(text, length, text.count);
  }
}

static void split_digits(Encoder *encoder, Text text) {
  const Tokenizer *t = encoder->tokenizer;
  size_t start = 0;
  for (size_t at = 0; t->settings->digits_apart && at < text.count; at++) {
    if (!is_digit(&t->unicode, text.items[at])) continue;
    encode_words(encoder, slice(text, start, at));
    encode_words(encoder, slice(text, at, at + 1));
    start = at + 1;
  }
  encode_words(encoder, slice(text, start, text.count));
}

static bool holds(const int32_t *sorted, size_t count, int32_t id) {
  size_t at = LOWER_BOUND(i, count, sorted[i] < id);
  return at < count && sorted[at] == id;
}

static bool starts_with(const Tokenizer *t, Text text, const AddedToken *token) {
  if (token->length > text.count) return false;
  uint32_t flags = 0;
  for (size_t i = 0; i < token->length; flags |= text.items[i++])
    if ((text.items[i] & ~LITERAL) != t->added_text.items[token->start + i]) return false;
  return !(flags & LITERAL) || !(holds(t->specials.items, t->specials.count, token->id) ||
                                 holds(t->placeholders.items, t->placeholders.count, token->id));
}

// The longest added token that the text starts with, or NULL.
static const AddedToken *added_token_at(const Tokenizer *t, AddedTokens added, Text text) {
  const uint32_t *spelling = t->added_text.items;
  uint32_t first = text.items[0] & ~LITERAL;
  size_t at = LOWER_BOUND(i, added.count, spelling[added.items[i].start] < first);
  for (; at < added.count && spelling[added.items[at].start] == first; at++) {
    const AddedToken *token = &added.items[at];
    if (starts_with(t, text, token)) return token;
  }
  return NULL;
}

static void split_added(Encoder *encoder, AddedTokens added, Text text, Stage *between) {
  const Tokenizer *t = encoder->tokenizer;
  size_t start = 0;
  for (size_t at = 0; at < text.count;) {
    const AddedToken *token = added_token_at(t, added, slice(text, at, text.count));
    if (!token) {
      at++;
      continue;
    }
    size_t end = at;
    while (token->takes_spaces && end > start &&
           kind_of(&t->unicode, text.items[end - 1] & ~LITERAL) == SPACE)
      end--;
    if (end > start) between(encoder, slice(text, start, end));
    APPEND(encoder->tokens, token->id);
    start = at += token->length;
  }
  if (text.count > start) between(encoder, slice(text, start, text.count));
}

static void normalize(Encoder *encoder, Text text) {
  const Tokenizer *t = encoder->tokenizer;
  for (size_t i = 0; i < text.count; i++) ((uint32_t *)text.items)[i] &= ~LITERAL;
  if (t->settings->normalizes) {
    normalize_nfc(&t->unicode, text, &encoder->normalized);
    text = (Text){encoder->normalized.items, encoder->normalized.count};
  }
  split_added(encoder, t->added_normalized, text, split_digits);
}

static aotpack_status encode(Encoder *encoder, const PromptText *text, aotpack_error *error) {
  size_t size = text->bytes.count;
  if (size > MAX_TEXT_BYTES)
    return fail(error, AOTPACK_TOO_LONG, "the text has %zu bytes, and the limit is %d", size,
                MAX_TEXT_BYTES);
  for (size_t at = 0, used; at < size; at += used) {
    int32_t character = utf8_decode(text->bytes.items + at, size - at, &used);
    if (character < 0)
      return fail(error, AOTPACK_INVALID_ARGUMENT, "the text is not UTF-8 at byte %zu", at);
    APPEND(&encoder->text,
           character | (touches_literal(text, (Span){at, at + used}) ? LITERAL : 0));
  }
  Text whole = {encoder->text.items, encoder->text.count};
  split_added(encoder, encoder->tokenizer->added, whole, normalize);
  bool failed = encoder->text.failed || encoder->normalized.failed || encoder->word.failed ||
                encoder->scratch.symbols.failed || encoder->scratch.candidates.failed;
  return failed ? out_of_memory(error) : AOTPACK_OK;
}

aotpack_status encode_text(const Tokenizer *t, const PromptText *text, bool framed, Tokens *tokens,
                           aotpack_error *error) {
  if (t->refusal)
    return fail(error, AOTPACK_UNSUPPORTED,
                "this model takes token ids and no text, because its tokenizer %s", t->refusal);
  Encoder encoder = {.tokenizer = t, .tokens = tokens};
  for (size_t i = 0; framed && i < t->opening.count; i++) APPEND(tokens, t->opening.items[i]);
  aotpack_status status = encode(&encoder, text, error);
  for (size_t i = 0; framed && i < t->closing.count; i++) APPEND(tokens, t->closing.items[i]);
  free(encoder.text.items);
  free(encoder.normalized.items);
  free(encoder.word.items);
  free(encoder.scratch.symbols.items);
  free(encoder.scratch.candidates.items);
  return status == AOTPACK_OK && tokens->failed ? out_of_memory(error) : status;
}
