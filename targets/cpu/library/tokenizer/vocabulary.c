#include "tokenizer/vocabulary.h"

#include "base/lower_bound.h"

bool are_in_bounds(const Pieces *p) {
  for (size_t i = 1; i < p->starts.count; i++)
    if (p->starts.items[i] < p->starts.items[i - 1]) return false;
  return p->starts.count && p->starts.items[p->starts.count - 1] == p->bytes.count;
}

Piece piece_of(const Pieces *p, int32_t token) {
  if (token < 0 || (size_t)token >= p->starts.count - 1) return (Piece){p->bytes.items, 0};
  const uint32_t *start = &p->starts.items[token];
  return (Piece){p->bytes.items + start[0], start[1] - start[0]};
}

size_t index_of_id(Ids ids, int32_t id) {
  size_t at = LOWER_BOUND(i, ids.count, ids.items[i] < id);
  return at < ids.count && ids.items[at] == id ? at : ids.count;
}

// What follows the prefix in one of its tokens.
static Piece rest_of(const Prefix *prefix, size_t index) {
  const Vocabulary *v = prefix->vocabulary;
  Piece piece = piece_of(&v->spellings, v->sorted.items[prefix->start + index]);
  size_t depth = prefix->depth < piece.size ? prefix->depth : piece.size;
  return (Piece){piece.bytes + depth, piece.size - depth};
}

static int next_byte(const Prefix *prefix, size_t index) {
  Piece rest = rest_of(prefix, index);
  return rest.size ? rest.bytes[0] : -1;
}

bool extend_prefix(Prefix *prefix, uint8_t byte) {
  prefix->start += LOWER_BOUND(i, prefix->end - prefix->start, next_byte(prefix, i) < byte);
  prefix->end =
      prefix->start + LOWER_BOUND(i, prefix->end - prefix->start, next_byte(prefix, i) == byte);
  prefix->depth++;
  return prefix->start < prefix->end;
}

static int compare_pieces(Piece a, Piece b) {
  size_t shared = a.size < b.size ? a.size : b.size;
  int order = shared ? memcmp(a.bytes, b.bytes, shared) : 0;
  return order ? order : (a.size > b.size) - (a.size < b.size);
}

int32_t find_token(Prefix prefix, Piece rest) {
  size_t count = prefix.end - prefix.start;
  size_t at = rest.size ? LOWER_BOUND(i, count, compare_pieces(rest_of(&prefix, i), rest) < 0) : 0;
  if (at == count || compare_pieces(rest_of(&prefix, at), rest)) return -1;
  int32_t id = prefix.vocabulary->sorted.items[prefix.start + at];
  return prefix.hides_reserved && has_id(prefix.vocabulary->reserved, id) ? -1 : id;
}

bool falls_back_to_bytes(const Vocabulary *v, Piece piece) {
  for (size_t i = 0; i < piece.size; i++)
    if (v->byte_tokens.items[piece.bytes[i]] < 0) return false;
  return true;
}
