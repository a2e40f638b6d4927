// Reads and checks tokenizer.bin.
#include "tokenizer/tokenizer.h"

#include <stdio.h>

#include "tokenizer/bpe.h"
#include "tokenizer/unigram.h"

typedef struct {
  uint32_t kind, option;
} StageRecord;

// The first release had only byte-level BPE, with these in place of stages.
typedef struct {
  uint32_t normalizes, digits_apart;
  uint32_t longest_number;  // 0 for ByteLevel's own pattern
} ReleasedSettings;

static void add_stage(Tokenizer *t, StageKind kind, uint32_t option, Text table) {
  t->stages[t->stage_count++] = (Stage){kind, option, table};
}

static void read_released_stages(Tokenizer *t) {
  const ReleasedSettings *settings = find_record(t->sections, "settings", sizeof *settings);
  if (!settings) return;
  Classes classes;  // one table, whose bits are those that each of these stages reads
  READ_SECTION(t->sections, "classes", classes);
  add_stage(t, ADDED_TOKENS, 0, classes);
  if (settings->normalizes) add_stage(t, NORMALIZE_NFC, 0, classes);
  add_stage(t, ADDED_NORMALIZED_TOKENS, 0, classes);
  if (settings->digits_apart) add_stage(t, SPLIT_AT_CHARACTERS, CUT_BEFORE | CUT_AFTER, classes);
  add_stage(t, settings->longest_number ? GPT4_WORDS : GPT2_WORDS, settings->longest_number,
            classes);
  add_stage(t, BPE_MODEL, FROM_BYTES | WHOLE_WORDS, (Text){});
  t->vocabulary.reserved = t->skipped;
}

static void read_stages(Tokenizer *t) {
  ARRAY(StageRecord) records;
  READ_SECTION(t->sections, "stages", records);
  if (!records.count) read_released_stages(t);
  for (size_t i = 0; i < records.count && records.count <= MAX_STAGES; i++) {
    char name[24];
    snprintf(name, sizeof name, "stage.%d", (int)i);
    Text table;
    READ_SECTION(t->sections, name, table);
    if (records.items[i].kind >= STAGE_KINDS) t->refusal = "needs a later library than this";
    add_stage(t, records.items[i].kind, records.items[i].option, table);
  }
}

static void read_tables(Tokenizer *t) {
  const Sections *s = t->sections;
  READ_SECTION(s, "decompositions", t->unicode.decompositions);
  READ_SECTION(s, "compositions", t->unicode.compositions);
  READ_SECTION(s, "charsmap_trie", t->charsmap.trie);
  READ_SECTION(s, "charsmap_replacements", t->charsmap.replacements);
  READ_SECTION(s, "grapheme_transitions", t->charsmap.transitions);
  READ_SECTION(s, "added", t->added);
  READ_SECTION(s, "added_normalized", t->added_normalized);
  READ_SECTION(s, "added_text", t->added_text);
  READ_SECTION(s, "opening", t->opening);
  READ_SECTION(s, "closing", t->closing);
  READ_SECTION(s, "pair", t->pair);
  READ_SECTION(s, "pieces", t->pieces.bytes);
  READ_SECTION(s, "piece_starts", t->pieces.starts);
  READ_SECTION(s, "specials", t->skipped);
  READ_SECTION(s, "first_forms", t->first_forms);
  t->drops_first_space = find_record(s, "drops_first_space", 1);

  Vocabulary *v = &t->vocabulary;
  READ_SECTION(s, "spellings", v->spellings.bytes);
  READ_SECTION(s, "spelling_starts", v->spellings.starts);
  if (!v->spellings.starts.count) v->spellings = t->pieces;  // as a byte-level one's are
  READ_SECTION(s, "whole_words", v->sorted);
  READ_SECTION(s, "byte_tokens", v->byte_tokens);
  READ_SECTION(s, "reserved", v->reserved);
  READ_SECTION(s, "merges", v->merges);
  READ_SECTION(s, "merged", v->merged);
  READ_SECTION(s, "scores", v->scores);
  const UnknownToken *unknown = find_record(s, "unknown", sizeof *unknown);
  v->unknown = unknown ? *unknown : (UnknownToken){.id = -1};
}

static bool has_valid_stages(const Tokenizer *t) {
  for (const Stage *stage = t->stages; stage < t->stages + t->stage_count; stage++) {
    bool replaces = stage->kind == REPLACE_STRING || stage->kind == REPLACE_RUN;
    if ((stage->kind >= BPE_MODEL) != (stage + 1 == t->stages + t->stage_count) ||
        (stage->kind == MAP_CHARACTERS && stage->option >= stage->table.count / 2) ||
        (replaces && (!stage->option || stage->option > stage->table.count)) ||
        (stage->kind == UNIGRAM_MODEL && !has_valid_scores(&t->vocabulary)))
      return false;
  }
  return t->stage_count;
}

static bool are_spelled(AddedTokens tokens, size_t characters) {
  for (const AddedToken *token = tokens.items; token < tokens.items + tokens.count; token++)
    if (!token->length || (uint64_t)token->start + token->length > characters) return false;
  return true;
}

static bool tables_agree(const Tokenizer *t) {
  const Vocabulary *v = &t->vocabulary;
  return has_valid_stages(t) && are_in_bounds(&t->pieces) &&
         t->first_forms.count < t->pieces.starts.count && are_in_bounds(&v->spellings) &&
         v->byte_tokens.count == 256 && has_valid_merges(v) &&
         are_spelled(t->added, t->added_text.count) &&
         are_spelled(t->added_normalized, t->added_text.count);
}

aotpack_status load_tokenizer(Tokenizer *t, const char *path, aotpack_error *error) {
  TRY(load_sections(path, &t->sections, error));
  return read_tokenizer(t, path, error);
}

aotpack_status read_tokenizer(Tokenizer *t, const char *path, aotpack_error *error) {
  read_tables(t);
  read_stages(t);
  // Beside stages, a refusal is meant for the first release's library.
  ARRAY(char) refusal;
  READ_SECTION(t->sections, "refusal", refusal);
  if (!t->stage_count && refusal.count && !refusal.items[refusal.count - 1])
    t->refusal = refusal.items;
  return t->refusal || tables_agree(t) ? AOTPACK_OK : damaged(path, "its tables disagree", error);
}
