// The symbols are a linked list and the candidate merges a heap, so n bytes take O(n log n).
#include "tokenizer/bpe.h"

#include "base/lower_bound.h"
#include "base/utf8.h"

enum { ID_BITS = 21, RANK_BITS = 22 };

static const uint32_t NONE = UINT32_MAX;

bool has_valid_merges(const Vocabulary *v) {
  for (size_t i = 0; i < v->merges.count; i++)
    if (v->merges.items[i] % (1 << RANK_BITS) >= v->merged.count) return false;
  return true;
}

// The rank of the merge of a symbol with the next, or NONE.
static uint32_t rank_at(const Vocabulary *v, const Symbol *symbols, uint32_t left) {
  if (left == NONE || symbols[left].token < 0 || symbols[left].next == NONE) return NONE;
  uint64_t pair = (uint64_t)symbols[left].token << ID_BITS | symbols[symbols[left].next].token;
  const uint64_t *merges = v->merges.items;
  size_t at = LOWER_BOUND(i, v->merges.count, merges[i] >> RANK_BITS < pair);
  bool found = at < v->merges.count && merges[at] >> RANK_BITS == pair;
  return found ? merges[at] % (1 << RANK_BITS) : NONE;
}

static void push_candidate(const Vocabulary *v, BpeScratch *scratch, uint32_t left) {
  uint32_t rank = rank_at(v, scratch->symbols.items, left);
  if (rank != NONE) heap_push(&scratch->candidates, (uint64_t)rank << 32 | left);
}

static void merge_all(const Vocabulary *v, bool hides_reserved, BpeScratch *scratch) {
  Symbol *symbols = scratch->symbols.items;
  for (uint32_t i = 0; i < scratch->symbols.count; i++) push_candidate(v, scratch, i);
  while (scratch->candidates.count) {
    uint64_t candidate = heap_pop(&scratch->candidates);
    uint32_t rank = candidate >> 32, at = (uint32_t)candidate;
    if (rank_at(v, symbols, at) != rank) continue;  // stale: one of the pair has changed
    Symbol *left = &symbols[at], *right = &symbols[left->next];
    // The unknown token is special, and may be one of the pair.
    if (hides_reserved && (has_id(v->reserved, v->merged.items[rank]) ||
                           has_id(v->reserved, left->token) || has_id(v->reserved, right->token)))
      continue;
    left->token = v->merged.items[rank];
    left->next = right->next;
    right->token = -1;
    if (left->next != NONE) symbols[left->next].previous = at;
    push_candidate(v, scratch, left->previous);
    push_candidate(v, scratch, at);
  }
}

static void add_symbol(BpeScratch *scratch, int32_t token) {
  uint32_t count = scratch->symbols.count;
  if (token >= 0) APPEND(&scratch->symbols, ((Symbol){token, count - 1, count + 1}));
}

static void add_bytes(const Vocabulary *v, Piece piece, BpeScratch *scratch) {
  for (size_t i = 0; i < piece.size; i++) add_symbol(scratch, v->byte_tokens.items[piece.bytes[i]]);
}

// As in `tokenizers`, an unknown token is held back past any characters that fall back to bytes.
static void add_characters(Prefix root, Piece word, BpeScratch *scratch) {
  const Vocabulary *v = root.vocabulary;
  int32_t held = -1;
  for (size_t at = 0, size; at < word.size; at += size) {
    utf8_decode(word.bytes + at, word.size - at, &size);
    Piece character = {word.bytes + at, size};
    int32_t token = find_token(root, character);
    if (token < 0 && falls_back_to_bytes(v, character)) {
      add_bytes(v, character, scratch);
      continue;
    }
    if (token >= 0 || !v->unknown.fuses) add_symbol(scratch, held);
    add_symbol(scratch, token);
    held = token < 0 ? v->unknown.id : -1;
  }
  add_symbol(scratch, held);
}

void encode_bpe(Prefix root, uint32_t options, Piece word, BpeScratch *scratch, Tokens *tokens) {
  int32_t whole = options & WHOLE_WORDS ? find_token(root, word) : -1;
  if (whole >= 0) {
    APPEND(tokens, whole);
    return;
  }
  scratch->symbols.count = 0;
  if (options & FROM_BYTES)
    add_bytes(root.vocabulary, word, scratch);
  else
    add_characters(root, word, scratch);
  if (!scratch->symbols.count) return;
  Symbol *symbols = scratch->symbols.items;
  symbols[scratch->symbols.count - 1].next = NONE;
  merge_all(root.vocabulary, root.hides_reserved, scratch);
  for (uint32_t at = 0; at != NONE; at = symbols[at].next) APPEND(tokens, symbols[at].token);
}
