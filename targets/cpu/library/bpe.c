// The symbols are a linked list and the candidate merges a heap, so n bytes take O(n log n).
#include "bpe.h"

#include "lower_bound.h"

static const uint32_t NONE = UINT32_MAX;

bool is_valid(const Vocabulary *v) {
  if (v->byte_tokens.count != 256 || !v->piece_starts.count) return false;
  for (size_t i = 1; i < v->piece_starts.count; i++)
    if (v->piece_starts.items[i] < v->piece_starts.items[i - 1]) return false;
  for (size_t i = 0; i < v->merges.count; i++)
    if (v->merges.items[i] % (1 << RANK_BITS) >= v->merged.count) return false;
  return v->piece_starts.items[v->piece_starts.count - 1] == v->pieces.count;
}

Piece piece_of(const Vocabulary *v, int32_t token) {
  if (token < 0 || (size_t)token >= v->piece_starts.count - 1) return (Piece){v->pieces.items, 0};
  const uint32_t *start = &v->piece_starts.items[token];
  return (Piece){v->pieces.items + start[0], start[1] - start[0]};
}

static int compare(Piece a, Piece b) {
  int order = memcmp(a.bytes, b.bytes, a.size < b.size ? a.size : b.size);
  return order ? order : (a.size > b.size) - (a.size < b.size);
}

static int32_t whole_word(const Vocabulary *v, Piece word) {
  const int32_t *ids = v->whole_words.items;
  size_t at = LOWER_BOUND(i, v->whole_words.count, compare(piece_of(v, ids[i]), word) < 0);
  return at < v->whole_words.count && !compare(piece_of(v, ids[at]), word) ? ids[at] : -1;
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

static void merge_all(const Vocabulary *v, BpeScratch *scratch) {
  Symbol *symbols = scratch->symbols.items;
  for (uint32_t i = 0; i < scratch->symbols.count; i++) push_candidate(v, scratch, i);
  while (scratch->candidates.count) {
    uint64_t candidate = heap_pop(&scratch->candidates);
    uint32_t rank = candidate >> 32, at = (uint32_t)candidate;
    if (rank_at(v, symbols, at) != rank) continue;  // stale: one of the pair has changed
    Symbol *left = &symbols[at], *right = &symbols[left->next];
    left->token = v->merged.items[rank];
    left->next = right->next;
    right->token = -1;
    if (left->next != NONE) symbols[left->next].previous = at;
    push_candidate(v, scratch, left->previous);
    push_candidate(v, scratch, at);
  }
}

void encode_word(const Vocabulary *v, Piece word, BpeScratch *scratch, Tokens *tokens) {
  int32_t whole = whole_word(v, word);
  if (whole >= 0) {
    APPEND(tokens, whole);
    return;
  }
  if (!MAKE_ROOM(&scratch->symbols, word.size)) return;
  Symbol *symbols = scratch->symbols.items;
  uint32_t count = 0;
  for (size_t i = 0; i < word.size; i++) {
    symbols[count] = (Symbol){v->byte_tokens.items[word.bytes[i]], count - 1, count + 1};
    count += symbols[count].token >= 0;
  }
  if (!count) return;
  symbols[count - 1].next = NONE;
  scratch->symbols.count = count;
  merge_all(v, scratch);
  for (uint32_t at = 0; at != NONE; at = symbols[at].next) APPEND(tokens, symbols[at].token);
}
