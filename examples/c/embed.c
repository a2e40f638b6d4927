// Prints the embedding of TEXT as a JSON list, from the folder that `aotpack unpack` wrote.
//
//   cc embed.c -I DIR -L DIR -laotpack -Wl,-rpath,"$(realpath DIR)" -o embed
//   ./embed DIR TEXT
#include <aotpack.h>
#include <stdio.h>
#include <stdlib.h>

static int print_embedding(aotpack_model *model, const char *text) {
  size_t width = aotpack_describe(model)->embedding_width;
  float *embedding = calloc(width, sizeof *embedding);
  aotpack_prompt prompt = {.size = sizeof prompt, .text = text};
  aotpack_error error;
  aotpack_status status = aotpack_embed(model, &prompt, embedding, width, &error);
  if (status == AOTPACK_OK) {
    // Nine digits give a float back exactly.
    for (size_t i = 0; i < width; i++) printf("%s%.9g", i ? ", " : "[", embedding[i]);
    puts("]");
  } else {
    fprintf(stderr, "%s\n", error.message);
  }
  free(embedding);
  return status != AOTPACK_OK;
}

int main(int argc, char **argv) {
  if (argc != 3) {
    fprintf(stderr, "usage: %s DIR TEXT\n", argv[0]);
    return 2;
  }
  aotpack_model *model;
  aotpack_error error;
  if (aotpack_open(argv[1], NULL, &model, &error) != AOTPACK_OK) {
    fprintf(stderr, "%s\n", error.message);
    return 1;
  }
  int failed = print_embedding(model, argv[2]);
  aotpack_close(model);
  return failed;
}
