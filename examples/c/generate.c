// Streams a greedy completion of PROMPT, from the folder that `aotpack unpack` wrote.
//
//   cc generate.c -I DIR -L DIR -laotpack -Wl,-rpath,"$(realpath DIR)" -o generate
//   ./generate DIR PROMPT [MAX_TOKENS]
#include <aotpack.h>
#include <stdio.h>
#include <stdlib.h>

enum { DEFAULT_MAX_TOKENS = 128 };

// Cancels once nobody is reading.
static int print_token(const aotpack_token *token, void *stream) {
  return fwrite(token->text, 1, token->text_bytes, stream) < token->text_bytes || fflush(stream);
}

int main(int argc, char **argv) {
  int max_tokens = argc == 4 ? atoi(argv[3]) : DEFAULT_MAX_TOKENS;
  if (argc < 3 || argc > 4 || max_tokens < 1) {
    fprintf(stderr, "usage: %s DIR PROMPT [MAX_TOKENS]\n", argv[0]);
    return 2;
  }
  aotpack_prompt prompt = {.size = sizeof prompt, .text = argv[2]};
  aotpack_sampling sampling = {.size = sizeof sampling, .max_tokens = max_tokens};

  aotpack_model *model;
  aotpack_error error;
  aotpack_status status = aotpack_open(argv[1], NULL, &model, &error);
  if (status == AOTPACK_OK)
    status = aotpack_generate(model, &prompt, &sampling, print_token, stdout, &error);
  aotpack_close(model);

  if (status != AOTPACK_OK) {
    fprintf(stderr, "%s\n", error.message);
    return 1;
  }
  putchar('\n');
  return 0;
}
