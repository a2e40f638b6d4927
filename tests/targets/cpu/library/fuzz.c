// fuzz MODE DIR ROUNDS: damages the files in DIR, or the text, or fails allocations, and uses
// whatever the library accepts. Prints how often each status came back.
#include <stdio.h>

#include "checksum.h"
#include "description.h"
#include "detokenizer.h"

enum { CHECKSUM_AT = 16, HEADER_BYTES = 24, ENTRY_BYTES = 40, STATUSES = AOTPACK_FAILED + 1 };

static const char TEXT[] = "It's  e\xcc\xa3\xcc\x82 \xed\x95\x9c 12345<|im_end|>\r\n the rain!";

static size_t below(size_t limit) { return (size_t)random() % limit; }

// The linker sends the library's allocations through these.
static long allocations_until_failure = -1;
void *__real_malloc(size_t), *__real_calloc(size_t, size_t), *__real_realloc(void *, size_t);
static bool fails(void) { return allocations_until_failure-- == 0; }
void *__wrap_malloc(size_t size) { return fails() ? NULL : __real_malloc(size); }
void *__wrap_calloc(size_t n, size_t size) { return fails() ? NULL : __real_calloc(n, size); }
void *__wrap_realloc(void *old, size_t size) { return fails() ? NULL : __real_realloc(old, size); }

// In the table of sections, or in one section however small it is beside the others.
static size_t some_place(const Mapping *file) {
  uint32_t sections;
  memcpy(&sections, file->data + 12, sizeof sections);
  if (!below(4)) return below(HEADER_BYTES + sections * ENTRY_BYTES);
  uint64_t span[2];
  memcpy(span, file->data + HEADER_BYTES + below(sections) * ENTRY_BYTES + 24, sizeof span);
  return span[0] + (span[1] ? below(span[1]) : 0);
}

// The checksum is made right again, or it alone would be tested.
static void write_damaged(const Mapping *file, const char *path) {
  static const uint32_t EDGES[] = {0, 1, 2, 255, 1 << 21, INT32_MAX, 1u << 31, UINT32_MAX};
  uint8_t *bytes = memcpy(calloc(file->size + 64, 1), file->data, file->size);
  for (int edits = 1 + below(3); edits--;) {
    size_t at = some_place(file), how = below(8);
    if (how < 3)
      bytes[at] ^= 1 << below(8);
    else if (how < 7)
      memcpy(bytes + at / 4 * 4, &EDGES[below(8)], 4);
    else
      memset(bytes + at, 'x', below(64));
  }
  size_t size = below(16) ? file->size : below(file->size);
  if (size >= HEADER_BYTES) {
    uint64_t sum = checksum(bytes + HEADER_BYTES, size - HEADER_BYTES);
    memcpy(bytes + CHECKSUM_AT, &sum, sizeof sum);
  }
  remove(path);  // the original lives on in its mapping
  FILE *out = fopen(path, "wb");
  if (!out || fwrite(bytes, 1, size, out) != size || fclose(out)) exit(3);
  free(bytes);
}

static int ignore(const aotpack_token *token, void *context) {
  (void)context;
  return token->text[token->text_bytes];
}

static aotpack_status use_model(const char *folder) {
  aotpack_model *model;
  aotpack_error error;
  aotpack_options options = {.size = sizeof options, .threads = 1};
  TRY(aotpack_open(folder, &options, &model, &error));
  const aotpack_info *info = aotpack_describe(model);
  aotpack_prompt prompt = {.size = sizeof prompt, .text = TEXT};
  if (!info->takes_text) prompt = (aotpack_prompt){sizeof prompt, 0, NULL, (int32_t[]){5, 6}, 2};
  aotpack_sampling sampling = {sizeof sampling, 2, 1, 1, below(2) * 5, below(3) / 2.f, 0, random()};
  float embedding[1024];
  aotpack_status status = info->embedding_width
                              ? aotpack_embed(model, &prompt, embedding, 1024, &error)
                              : aotpack_generate(model, &prompt, &sampling, ignore, NULL, &error);
  aotpack_close(model);
  return status;
}

static aotpack_status use_tokenizer(const char *path, const char *text) {
  Tokenizer tokenizer = {};
  Detokenizer detokenizer = {};
  Tokens tokens = {};
  aotpack_error error;
  aotpack_status status = load_tokenizer(&tokenizer, path, &error);
  if (status == AOTPACK_OK) status = encode_text(&tokenizer, text, true, &tokens, &error);
  for (size_t i = 0; i < tokens.count; i++) {
    detokenize(&detokenizer, &tokenizer, tokens.items[i], false);
    detokenize(&detokenizer, &tokenizer, (int32_t)below(600) - 10, !below(8));
  }
  free(tokens.items);
  free_detokenizer(&detokenizer);
  free(tokenizer.sections);
  return status;
}

static aotpack_status use_damaged_text(const char *path) {
  size_t size = below(sizeof TEXT);
  char *text = strndup(TEXT + below(sizeof TEXT - size), size);
  for (int edits = below(3); size && edits--;) text[below(size)] = random();
  aotpack_status status = use_tokenizer(path, text);
  free(text);
  return status;
}

int main(int argc, char **argv) {
  if (argc != 4) return 2;
  const char *mode = argv[1], *folder = argv[2];
  bool of_model = !strcmp(mode, "description");
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", folder, of_model ? "model.bin" : "cpu/tokenizer.bin");
  Mapping original;
  if (map_file(path, &original, NULL)) return 3;

  int counts[STATUSES] = {};
  srandom(1);
  for (int round = 0; round < atoi(argv[3]); round++) {
    if (!strcmp(mode, "memory")) {
      allocations_until_failure = round;
      counts[use_model(folder)]++;
    } else if (!strcmp(mode, "text")) {
      counts[use_damaged_text(path)]++;
    } else {
      write_damaged(&original, path);
      counts[of_model ? use_model(folder) : use_tokenizer(path, TEXT)]++;
    }
  }
  for (int status = 0; status < STATUSES; status++) printf("%d\n", counts[status]);
}
