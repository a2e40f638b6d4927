// Fuzzes the static library's model.data. With the mode "damaged" it has wrong bytes and a wrong
// length, and with any it lies at some offset in a larger file.
#include <limits.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/status.h"
#include "fuzzing.h"

enum { HEADER_BYTES = 16, DESCRIPTION_SIZE_AT = 8 };

static uint8_t original[1 << 24];
static size_t size;

static void read_original(const char *folder) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/model.data", folder);
  FILE *file = fopen(path, "rb");
  if (!file) exit(3);
  size = fread(original, 1, sizeof original, file);
  if (!feof(file) || fclose(file)) exit(3);
}

static void write_at(int descriptor, const void *bytes, size_t count, size_t offset) {
  if (pwrite(descriptor, bytes, count, offset) != (ssize_t)count) exit(3);
}

static uint64_t some_number(void) {
  const uint64_t edges[] = {0, 1, 23, 24, 64, size - 64, size, INT64_MAX, -64ull, UINT64_MAX};
  return below(2) ? edges[below(sizeof edges / sizeof *edges)] : below(size >> below(16));
}

static void damage(int descriptor, uint64_t *offset, uint64_t *length) {
  uint64_t number = some_number();
  size_t how = below(8), reach = how == 4 ? HEADER_BYTES : size >> below(12);
  if (how == 0)
    *offset = number;
  else if (how == 1)
    *length = number;
  else if (how == 2)
    write_at(descriptor, &number, sizeof number, *offset + DESCRIPTION_SIZE_AT);
  else if (how == 3 && ftruncate(descriptor, below(size)))
    exit(3);
  else if (how < 7)
    write_at(descriptor, &number, 1, *offset + below(reach));
}

static int ignore(const aotpack_token *token, void *context) {
  (void)context;
  return token->text[token->text_bytes];
}

aotpack_status fuzz_once(const char *mode, const char *folder) {
  if (!size) read_original(folder);
  int descriptor = memfd_create("asset", 0);
  uint64_t offset = below(2) ? 64 * below(200) : below(10000), length = size;
  write_at(descriptor, original, size, offset);
  if (!strcmp(mode, "damaged")) damage(descriptor, &offset, &length);

  aotpack_model *model;
  aotpack_error error;
  aotpack_options options = {.size = sizeof options, .threads = 1, .verify_checksums = 1};
  aotpack_status status = aotpack_open_fd(descriptor, offset, length, &options, &model, &error);
  close(descriptor);
  TRY(status);
  aotpack_prompt prompt = {.size = sizeof prompt, .text = "It rains."};
  aotpack_sampling sampling = {.size = sizeof sampling, .max_tokens = 2};
  status = aotpack_generate(model, &prompt, &sampling, ignore, NULL, &error);
  aotpack_close(model);
  return status;
}
