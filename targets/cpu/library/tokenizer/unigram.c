#include "tokenizer/unigram.h"

#include "base/utf8.h"

bool has_valid_scores(const Vocabulary *v) {
  for (size_t i = 0; i < v->sorted.count; i++)
    if ((uint32_t)v->sorted.items[i] >= v->scores.count) return false;
  return true;
}

// Of two that tie, the one with the longer last token stays.
static void offer(Spelling *from, size_t size, int32_t token, double score) {
  Spelling longer = {score + from->score, size, token};
  if (!from[size].size || longer.score > from[size].score) from[size] = longer;
}

static void fill_lattice(Prefix root, Piece word, Spelling *best) {
  const Vocabulary *v = root.vocabulary;
  for (size_t at = 0, character_size; at < word.size; at += character_size) {
    utf8_decode(word.bytes + at, word.size - at, &character_size);
    bool is_known = false;
    Prefix prefix = root;
    while (at + prefix.depth < word.size && extend_prefix(&prefix, word.bytes[at + prefix.depth])) {
      int32_t token = find_token(prefix, (Piece){});
      if (token < 0) continue;
      offer(best + at, prefix.depth, token, v->scores.items[token]);
      is_known |= prefix.depth == character_size;
    }
    if (!is_known) offer(best + at, character_size, v->unknown.id, v->unknown.score);
  }
}

// Appends in reverse, as the lattice is walked from its end. A run may spell the unknown token.
static void append_unknown(Prefix root, Piece run, Tokens *tokens) {
  const Vocabulary *v = root.vocabulary;
  int32_t token = find_token(root, run);
  if (token >= 0 || !falls_back_to_bytes(v, run))
    APPEND(tokens, token >= 0 ? token : v->unknown.id);
  else
    for (size_t i = run.size; i--;) APPEND(tokens, v->byte_tokens.items[run.bytes[i]]);
}

void encode_unigram(Prefix root, Piece word, Lattice *lattice, Tokens *tokens) {
  if (!MAKE_ROOM(lattice, word.size + 1)) return;
  Spelling *best = memset(lattice->items, 0, (word.size + 1) * sizeof *best);
  fill_lattice(root, word, best);
  size_t first = tokens->count;
  for (size_t end = word.size, start; best[end].size; end = start) {
    start = end;
    while (best[start].size && best[start].token == root.vocabulary->unknown.id)
      start -= best[start].size;
    if (start < end) {
      append_unknown(root, (Piece){word.bytes + start, end - start}, tokens);
    } else {
      APPEND(tokens, best[end].token);
      start -= best[end].size;
    }
  }
  for (size_t last = tokens->count; first + 1 < last; first++) {
    int32_t token = tokens->items[--last];
    tokens->items[last] = tokens->items[first];
    tokens->items[first] = token;
  }
}
