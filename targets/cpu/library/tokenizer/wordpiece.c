#include "tokenizer/wordpiece.h"

// Shortens the word by the token that it returns. That is -1 if there is none.
static int32_t take_longest(Prefix prefix, Piece *word) {
  Piece whole = *word;
  int32_t longest = -1;
  for (size_t size = 1; size <= whole.size && extend_prefix(&prefix, whole.bytes[size - 1]);
       size++) {
    int32_t token = find_token(prefix, (Piece){});
    if (token < 0) continue;
    longest = token;
    *word = (Piece){whole.bytes + size, whole.size - size};
  }
  return longest;
}

void encode_wordpiece(Prefix root, Text mark, Piece word, Tokens *tokens) {
  size_t before = tokens->count;
  for (Prefix prefix = root; word.size;) {
    int32_t token = take_longest(prefix, &word);
    if (token < 0) {
      tokens->count = before;
      APPEND(tokens, root.vocabulary->unknown.id);
      return;
    }
    APPEND(tokens, token);
    while (word.size && prefix.depth < mark.count) extend_prefix(&prefix, mark.items[prefix.depth]);
  }
}
