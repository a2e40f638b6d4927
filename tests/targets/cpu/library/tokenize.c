// tokenize TABLES encode: for each text of the input, which ends in NUL, prints a line of ids.
//   A byte 0xff begins or ends a literal part.
// tokenize TABLES decode: for each line of ids, prints each token's text in hex on one line.
//   The first id is the prompt's last.
#include <stdio.h>

#include "tokenizer/detokenizer.h"

static void check(aotpack_status status, const aotpack_error *error) {
  if (status == AOTPACK_OK) return;
  fprintf(stderr, "%s\n", error->message);
  exit(1);
}

static void encode(const Tokenizer *tokenizer, const char *text) {
  Tokens tokens = {};
  aotpack_error error;
  PromptText whole = {};
  for (bool is_literal = false; *text; is_literal = !is_literal) {
    size_t size = strcspn(text, "\xff");
    (is_literal ? append_literal : append_markup)(&whole, text, size);
    text += size + !!text[size];
  }
  check(encode_text(tokenizer, &whole, true, &tokens, &error), &error);
  free_prompt_text(&whole);
  for (size_t i = 0; i < tokens.count; i++) printf("%d ", tokens.items[i]);
  free(tokens.items);
}

static void decode(const Tokenizer *tokenizer, char *line) {
  Detokenizer detokenizer = {};
  follow_prompt(&detokenizer, tokenizer, strtol(line, &line, 10));
  while (*line != '\n') {
    int32_t token = strtol(line, &line, 10);
    if (!detokenize(&detokenizer, tokenizer, token, *line == '\n')) exit(1);
    for (size_t i = 0; i + 1 < detokenizer.text.count; i++)
      printf("%02x", detokenizer.text.items[i]);
    putchar(' ');
  }
  free_detokenizer(&detokenizer);
}

int main(int argc, char **argv) {
  if (argc != 3) return 2;
  Tokenizer tokenizer = {};
  aotpack_error error;
  check(load_tokenizer(&tokenizer, argv[1], &error), &error);
  bool encodes = !strcmp(argv[2], "encode");
  char *item = NULL;
  for (size_t capacity = 0; getdelim(&item, &capacity, encodes ? 0 : '\n', stdin) > 0; puts(""))
    encodes ? encode(&tokenizer, item) : decode(&tokenizer, item);
  free(item);
  free(tokenizer.sections);
}
