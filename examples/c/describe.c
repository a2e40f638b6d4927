// Answers a question about a picture, from the folder that `aotpack unpack` wrote. Each further
// picture and question goes on with the same chat.
//
//   cc describe.c -I DIR -L DIR -laotpack -Wl,-rpath,"$(realpath DIR)" -o describe
//   ./describe DIR IMAGE.ppm QUESTION [IMAGE.ppm QUESTION]...
//
// An app has a decoder of its own. This reads binary PPM, which `magick photo.jpg photo.ppm`
// writes.
#include <aotpack.h>
#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_TURNS = 16, MAX_TOKENS = 256, MAX_PPM_NUMBER = 65535 };

typedef struct {
  char *text;
  size_t size;
} Answer;

// Skips a comment, and takes CR LF as one character, so that the LF is not read as a pixel.
static int read_header_char(FILE *file) {
  int c = getc(file);
  if (c == '#')
    while (c != '\n' && c != '\r' && c != EOF) c = getc(file);
  if (c == '\r') {
    int next = getc(file);
    if (next != '\n') ungetc(next, file);
  }
  return c;
}

// Also takes the one character after it. Returns 0 if there is no number in range.
static unsigned read_number(FILE *file) {
  int c;
  do c = read_header_char(file);
  while (isspace(c));
  unsigned number = 0;
  for (; isdigit(c) && number <= MAX_PPM_NUMBER; c = read_header_char(file))
    number = number * 10 + c - '0';
  return number <= MAX_PPM_NUMBER ? number : 0;
}

// Returns why it failed, or NULL.
static const char *read_ppm(FILE *file, aotpack_image *image) {
  if (getc(file) != 'P' || getc(file) != '6') return "it is not a binary PPM (P6)";
  image->width = read_number(file);
  image->height = read_number(file);
  unsigned white = read_number(file);
  if (!image->width || !image->height || !white) return "its sizes must be from 1 to 65535";
  size_t count = (size_t)image->width * image->height * 3;
  uint8_t *pixels = malloc(count);
  if (!(image->pixels = pixels)) return "there is not enough memory";
  if (white == 255) return fread(pixels, 1, count, file) < count ? "it is cut short" : NULL;
  for (size_t i = 0; i < count; i++) {
    int high = white > 255 ? getc(file) : 0, low = getc(file);
    if (low == EOF) return "it is cut short";
    pixels[i] = (uint8_t)(((unsigned)(high * 256 + low) * 255 + white / 2) / white);
  }
  return NULL;
}

static int load_picture(const char *path, aotpack_image *image) {
  FILE *file = fopen(path, "rb");
  const char *fault = file ? read_ppm(file, image) : strerror(errno);
  if (file) fclose(file);
  if (fault) fprintf(stderr, "cannot read %s: %s\n", path, fault);
  return !fault;
}

// Prints the token, and keeps it for the next turn. Cancels once nobody is reading.
static int take_token(const aotpack_token *token, void *context) {
  Answer *answer = context;
  char *longer = realloc(answer->text, answer->size + token->text_bytes + 1);
  if (!longer) return 1;
  memcpy(longer + answer->size, token->text, token->text_bytes + 1);
  *answer = (Answer){longer, answer->size + token->text_bytes};
  return fwrite(token->text, 1, token->text_bytes, stdout) < token->text_bytes || fflush(stdout);
}

static aotpack_status chat(aotpack_model *model, const aotpack_image *images, char **questions,
                           int turns, aotpack_error *error) {
  aotpack_message messages[2 * MAX_TURNS];
  Answer answers[MAX_TURNS] = {{0}};
  aotpack_prompt prompt = {.size = sizeof prompt, .messages = messages};
  aotpack_sampling sampling = {.size = sizeof sampling, .max_tokens = MAX_TOKENS};
  aotpack_status status = AOTPACK_OK;
  for (int turn = 0; turn < turns && status == AOTPACK_OK; turn++) {
    // The library is given the whole chat each time, and computes only what is new.
    messages[prompt.message_count++] =
        (aotpack_message){sizeof *messages, "user", questions[turn], &images[turn], 1};
    status = aotpack_generate(model, &prompt, &sampling, take_token, &answers[turn], error);
    messages[prompt.message_count++] =
        (aotpack_message){sizeof *messages, "assistant", answers[turn].text, NULL, 0};
    if (status == AOTPACK_OK) putchar('\n');
  }
  for (int turn = 0; turn < turns; turn++) free(answers[turn].text);
  return status;
}

int main(int argc, char **argv) {
  int turns = argc / 2 - 1;
  if (argc % 2 || turns < 1 || turns > MAX_TURNS) {
    fprintf(stderr, "usage: %s DIR IMAGE.ppm QUESTION, with up to %d pictures and questions\n",
            argv[0], MAX_TURNS);
    return 2;
  }
  aotpack_image images[MAX_TURNS] = {{0}};
  char *questions[MAX_TURNS];
  int ok = 1;
  for (int turn = 0; turn < turns && ok; turn++) {
    images[turn].size = sizeof *images;
    ok = load_picture(argv[2 + 2 * turn], &images[turn]);
    questions[turn] = argv[3 + 2 * turn];
  }

  aotpack_model *model = NULL;
  aotpack_error error;
  if (ok && (aotpack_open(argv[1], NULL, &model, &error) ||
             chat(model, images, questions, turns, &error))) {
    fprintf(stderr, "%s\n", error.message);
    ok = 0;
  }
  aotpack_close(model);
  for (int turn = 0; turn < turns; turn++) free((void *)images[turn].pixels);
  return !ok;
}
