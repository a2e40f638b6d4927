// Passes a text through the tokenizer's stages.
#include "base/utf8.h"
#include "tokenizer/added_tokens.h"
#include "tokenizer/bpe.h"
#include "tokenizer/normalizers.h"
#include "tokenizer/unigram.h"
#include "tokenizer/wordpiece.h"
#include "tokenizer/words.h"

// So that positions fit 32 bits. Normalizing may lengthen a text.
enum { MAX_TEXT_BYTES = 1 << 27, MAX_CHARACTERS = 1 << 29 };
enum { DELIMITER = 4 };  // in a class, above its kind

typedef struct {
  const Tokenizer *tokenizer;
  Tokens *tokens;
  Prefix root;
  bool is_past_start, has_overflowed;
  CodePoints given, rewritten[MAX_STAGES];
  Bytes word;
  BpeScratch bpe;
  Lattice lattice;
} Encoder;

static void run_stage(Encoder *encoder, const Stage *stage, Text text);

static CodePoints *emptied_output(Encoder *encoder, const Stage *stage) {
  CodePoints *output = &encoder->rewritten[stage - encoder->tokenizer->stages];
  output->count = 0;
  return output;
}

static void pass_on(Encoder *encoder, const Stage *stage, const CodePoints *output) {
  encoder->has_overflowed |= output->count > MAX_CHARACTERS;
  if (!encoder->has_overflowed) run_stage(encoder, stage + 1, (Text){output->items, output->count});
}

static void pass_on_between_added(Encoder *encoder, const Stage *stage, Text text) {
  if (stage->kind == ADDED_TOKENS) {
    run_stage(encoder, stage + 1, text);
    return;
  }
  CodePoints *unmarked = emptied_output(encoder, stage);
  append_text(unmarked, text, 0);
  pass_on(encoder, stage, unmarked);
}

static void split_at_added(Encoder *encoder, const Stage *stage, Text text) {
  size_t start = 0, at = 0;
  Span span;
  for (const AddedToken *token;
       (token = next_added_token(encoder->tokenizer, stage, text, &at, &span)); start = span.end) {
    if (span.start > start) pass_on_between_added(encoder, stage, slice(text, start, span.start));
    APPEND(encoder->tokens, token->id);
    encoder->is_past_start = true;
  }
  pass_on_between_added(encoder, stage, slice(text, start, text.count));
}

static void rewrite(Encoder *encoder, const Stage *stage, Text text) {
  const Tokenizer *t = encoder->tokenizer;
  CodePoints *output = emptied_output(encoder, stage);
  Text table = stage->table;
  if (stage->kind == MAP_CHARACTERS)
    map_characters(table, stage->option, text, output);
  else if (stage->kind == APPLY_CHARSMAP)
    apply_charsmap(&t->charsmap, table, text, output);
  else if (stage->kind == NORMALIZE_NFD)
    normalize_nfd(&t->unicode, table, text, output);
  else if (stage->kind == NORMALIZE_NFC)
    normalize_nfc(&t->unicode, table, text, output);
  else
    replace_pattern(slice(table, 0, stage->option), stage->kind == REPLACE_RUN,
                    slice(table, stage->option, table.count), text, output);
  pass_on(encoder, stage, output);
}

static void prepend(Encoder *encoder, const Stage *stage, Text text) {
  CodePoints *output = emptied_output(encoder, stage);
  bool is_due = stage->option != PREPEND_AT_START_IF_ABSENT || !encoder->is_past_start;
  if (stage->option == PREPEND_ALWAYS || (is_due && !starts_with(text, stage->table)))
    append_text(output, stage->table, 0);
  for (size_t i = 0; i < text.count; i++) APPEND(output, text.items[i]);
  pass_on(encoder, stage, output);
}

static void strip_spaces(Encoder *encoder, const Stage *stage, Text text) {
  size_t start = 0, end = text.count;
  while (stage->option & STRIP_LEFT && start < end &&
         kind_of(stage->table, text.items[start]) == SPACE)
    start++;
  while (stage->option & STRIP_RIGHT && start < end &&
         kind_of(stage->table, text.items[end - 1]) == SPACE)
    end--;
  run_stage(encoder, stage + 1, slice(text, start, end));
}

static void split_at_characters(Encoder *encoder, const Stage *stage, Text text) {
  size_t start = 0;
  for (size_t at = 0; at < text.count; at++) {
    if (!(class_of(stage->table, text.items[at]) & DELIMITER)) continue;
    if (stage->option & CUT_BEFORE) {
      run_stage(encoder, stage + 1, slice(text, start, at));
      start = stage->option & DROP_DELIMITER ? at + 1 : at;
    }
    if (stage->option & CUT_AFTER) {
      run_stage(encoder, stage + 1, slice(text, start, at + 1));
      start = at + 1;
    }
  }
  run_stage(encoder, stage + 1, slice(text, start, text.count));
}

static void split_into_words(Encoder *encoder, const Stage *stage, Text text) {
  for (size_t length; text.count; text = slice(text, length, text.count)) {
    if (stage->kind == GPT2_WORDS)
      length = gpt2_word(stage->table, text);
    else if (stage->kind == GPT4_WORDS)
      length = gpt4_word(stage->table, text, stage->option);
    else
      length = cased_word(stage->table, text, stage->option, stage->kind == O200K_WORDS);
    run_stage(encoder, stage + 1, slice(text, 0, length));
  }
}

static void encode_word(Encoder *encoder, const Stage *stage, Text text) {
  Bytes *bytes = &encoder->word;
  bytes->count = 0;
  for (size_t i = 0; i < text.count; i++) utf8_append(bytes, text.items[i] & CODE_POINT);
  if (bytes->failed) return;
  Piece word = {bytes->items, bytes->count};
  if (stage->kind == BPE_MODEL)
    encode_bpe(encoder->root, stage->option, word, &encoder->bpe, encoder->tokens);
  else if (stage->kind == UNIGRAM_MODEL)
    encode_unigram(encoder->root, word, &encoder->lattice, encoder->tokens);
  else if (text.count <= stage->option)
    encode_wordpiece(encoder->root, stage->table, word, encoder->tokens);
  else
    APPEND(encoder->tokens, encoder->tokenizer->vocabulary.unknown.id);
}

static void (*const STAGES[STAGE_KINDS])(Encoder *, const Stage *, Text) = {
    [ADDED_TOKENS] = split_at_added,
    [ADDED_NORMALIZED_TOKENS] = split_at_added,
    [MAP_CHARACTERS] = rewrite,
    [APPLY_CHARSMAP] = rewrite,
    [NORMALIZE_NFD] = rewrite,
    [NORMALIZE_NFC] = rewrite,
    [REPLACE_STRING] = rewrite,
    [REPLACE_RUN] = rewrite,
    [PREPEND_STRING] = prepend,
    [STRIP_SPACES] = strip_spaces,
    [SPLIT_AT_CHARACTERS] = split_at_characters,
    [GPT2_WORDS] = split_into_words,
    [GPT4_WORDS] = split_into_words,
    [TEKKEN_WORDS] = split_into_words,
    [O200K_WORDS] = split_into_words,
    [BPE_MODEL] = encode_word,
    [WORDPIECE_MODEL] = encode_word,
    [UNIGRAM_MODEL] = encode_word,
};

static void run_stage(Encoder *encoder, const Stage *stage, Text text) {
  if (text.count) STAGES[stage->kind](encoder, stage, text);
}

static aotpack_status encode_unframed(Encoder *encoder, const PromptText *text,
                                      aotpack_error *error) {
  size_t size = text->bytes.count;
  if (size > MAX_TEXT_BYTES)
    return fail(error, AOTPACK_TOO_LONG, "the text has %zu bytes, and the limit is %d", size,
                MAX_TEXT_BYTES);
  for (size_t at = 0, used; at < size; at += used) {
    int32_t character = utf8_decode(text->bytes.items + at, size - at, &used);
    if (character < 0)
      return fail(error, AOTPACK_INVALID_ARGUMENT, "the text is not UTF-8 at byte %zu", at);
    APPEND(&encoder->given,
           character | (touches_literal(text, (Span){at, at + used}) ? LITERAL : 0));
  }
  run_stage(encoder, encoder->tokenizer->stages,
            (Text){encoder->given.items, encoder->given.count});
  if (!encoder->has_overflowed) return AOTPACK_OK;
  return fail(error, AOTPACK_TOO_LONG, "once normalized, the text has over %d characters",
              MAX_CHARACTERS);
}

// Returns whether every allocation had succeeded.
static bool free_encoder(Encoder *encoder) {
  bool failed = encoder->given.failed || encoder->word.failed || encoder->lattice.failed ||
                encoder->bpe.symbols.failed || encoder->bpe.candidates.failed;
  for (size_t i = 0; i < MAX_STAGES; i++) {
    failed |= encoder->rewritten[i].failed;
    free(encoder->rewritten[i].items);
  }
  free(encoder->given.items);
  free(encoder->word.items);
  free(encoder->lattice.items);
  free(encoder->bpe.symbols.items);
  free(encoder->bpe.candidates.items);
  return !failed;
}

static aotpack_status refuse_text(const Tokenizer *t, aotpack_error *error) {
  return fail(error, AOTPACK_UNSUPPORTED,
              "this model takes token ids and no text, because its tokenizer %s", t->refusal);
}

aotpack_status encode_text(const Tokenizer *t, const PromptText *text, bool framed, Tokens *tokens,
                           aotpack_error *error) {
  if (t->refusal) return refuse_text(t, error);
  // Unigram's vocabulary holds the special tokens too. They are hidden from it beside a user's
  // text, which loses nothing: the markup's own are found earlier, as added tokens.
  Encoder encoder = {
      .tokenizer = t, .tokens = tokens, .root = empty_prefix(&t->vocabulary, text->literals.count)};
  for (size_t i = 0; framed && i < t->opening.count; i++) APPEND(tokens, t->opening.items[i]);
  aotpack_status status = encode_unframed(&encoder, text, error);
  for (size_t i = 0; framed && i < t->closing.count; i++) APPEND(tokens, t->closing.items[i]);
  bool had_memory = free_encoder(&encoder) && !tokens->failed;
  return status == AOTPACK_OK && !had_memory ? out_of_memory(error) : status;
}

aotpack_status encode_pair(const Tokenizer *t, const PromptText texts[2], Tokens *tokens,
                           Tokens *types, aotpack_error *error) {
  if (t->refusal) return refuse_text(t, error);
  if (!t->pair.count)
    return fail(error, AOTPACK_UNSUPPORTED,
                "this model's tokenizer tables cannot join two texts. If an earlier aotpack built "
                "it, build it again.");
  for (const PairPart *part = t->pair.items; part < t->pair.items + t->pair.count; part++) {
    if (part->id == FIRST_TEXT || part->id == SECOND_TEXT)
      TRY(encode_text(t, &texts[part->id == SECOND_TEXT], false, tokens, error));
    else
      APPEND(tokens, part->id);
    while (types->count < tokens->count && !types->failed) APPEND(types, part->type);
  }
  return tokens->failed || types->failed ? out_of_memory(error) : AOTPACK_OK;
}
