#include "fuzzing.h"

#include <limits.h>
#include <stdbool.h>

#include "base/checksum.h"

enum { CHECKSUM_AT = 16, HEADER_BYTES = 24, ENTRY_BYTES = 40, STATUSES = AOTPACK_FAILED + 1 };

typedef struct {
  uint8_t data[1 << 25];
  size_t size;
} File;

// The linker sends the library's allocations through these.
static long allocations_until_failure = -1;
void *__real_malloc(size_t), *__real_calloc(size_t, size_t), *__real_realloc(void *, size_t);
static bool fails(void) { return allocations_until_failure-- == 0; }
void *__wrap_malloc(size_t size) { return fails() ? NULL : __real_malloc(size); }
void *__wrap_calloc(size_t n, size_t size) { return fails() ? NULL : __real_calloc(n, size); }
void *__wrap_realloc(void *old, size_t size) { return fails() ? NULL : __real_realloc(old, size); }

// In the table of sections, or in one section however small it is beside the others.
static size_t some_place(const File *file) {
  uint32_t sections;
  memcpy(&sections, file->data + 12, sizeof sections);
  if (!below(4)) return below(HEADER_BYTES + sections * ENTRY_BYTES);
  uint64_t span[2];
  memcpy(span, file->data + HEADER_BYTES + below(sections) * ENTRY_BYTES + 24, sizeof span);
  return span[0] + (span[1] ? below(span[1]) : 0);
}

// The checksum is made right again, or it alone would be tested.
static void write_damaged(const File *file, const char *path) {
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
  FILE *out = fopen(path, "wb");
  if (!out || fwrite(bytes, 1, size, out) != size || fclose(out)) exit(3);
  free(bytes);
}

int main(int argc, char **argv) {
  if (argc != 4) return 2;
  const char *mode = argv[1], *folder = argv[2];
  bool of_model = !strcmp(mode, "description"), of_tokenizer = !strcmp(mode, "tokenizer");
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", folder, of_model ? "model.bin" : "cpu/tokenizer.bin");
  static File original;
  if (of_model || of_tokenizer) {
    FILE *in = fopen(path, "rb");
    if (!in) return 3;
    original.size = fread(original.data, 1, sizeof original.data, in);
    if (!feof(in) || fclose(in)) return 3;
  }

  int counts[STATUSES] = {};
  srandom(1);
  for (int round = 0; round < atoi(argv[3]); round++) {
    if (!strcmp(mode, "memory")) allocations_until_failure = round;
    if (original.size) write_damaged(&original, path);
    counts[fuzz_once(mode, folder)]++;
  }
  for (int status = 0; status < STATUSES; status++) printf("%d\n", counts[status]);
}
