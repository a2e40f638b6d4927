// open_asset FILE OFFSET LENGTH: opens a model as an Android app does, and asks it about the RGB
// pixels on standard input. Prints the page size, the variant, and the answer's token ids.
#include <aotpack.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { WIDTH = 60, HEIGHT = 40, TOKENS = 12 };

static int print_id(const aotpack_token *token, void *context) {
  (void)context;
  return printf(" %d", token->id) < 0;
}

int main(int argc, char **argv) {
  static uint8_t pixels[HEIGHT * WIDTH * 3];
  if (argc != 4 || fread(pixels, sizeof pixels, 1, stdin) != 1) return 2;
  aotpack_image image = {.size = sizeof image, .width = WIDTH, .height = HEIGHT, .pixels = pixels};
  aotpack_message message = {sizeof message, "user", "What is it?", &image, 1};
  aotpack_prompt prompt = {.size = sizeof prompt, .messages = &message, .message_count = 1};
  aotpack_sampling sampling = {.size = sizeof sampling, .max_tokens = TOKENS, .ignore_eos = 1};
  aotpack_options options = {.size = sizeof options, .threads = 2, .verify_checksums = 1};

  aotpack_model *model;
  aotpack_error error;
  int descriptor = open(argv[1], O_RDONLY);
  aotpack_status status =
      aotpack_open_fd(descriptor, atoll(argv[2]), atoll(argv[3]), &options, &model, &error);
  close(descriptor);
  if (status == AOTPACK_OK) {
    printf("%ld %s", sysconf(_SC_PAGESIZE), aotpack_describe(model)->variant);
    status = aotpack_generate(model, &prompt, &sampling, print_id, NULL, &error);
  }
  aotpack_close(model);
  if (status != AOTPACK_OK) fprintf(stderr, "%s\n", error.message);
  return status;
}
