// model.data, as run/sources.py writes it: a header, the description, the tokenizer's tables and
// the weights. Each starts at a multiple of ALIGNMENT.
#include <stdio.h>

#include "base/checksum.h"
#include "fingerprint.h"
#include "loader.h"
#include "storage.h"

enum { ALIGNMENT = 64 };  // which abi.h asks of the weights

typedef struct {
  char magic[8];
  uint64_t description_bytes;
} Header;

// Cuts the next part from the front of `rest`. Returns NULL if there is not that much left.
static const uint8_t *take_part(WatchedFile *rest, uint64_t size) {
  uint64_t padding = -size % ALIGNMENT;
  if (size > rest->size || padding > rest->size - size) return NULL;
  const uint8_t *part = rest->data;
  rest->data += size + padding;
  rest->size -= size + padding;
  return part;
}

static aotpack_status take_description(Description *d, WatchedFile *rest, aotpack_error *error) {
  Header header;
  const uint8_t *part = take_part(rest, sizeof header);
  if (!part || memcmp(part, "aotdata", sizeof header.magic))
    return malformed(d, "it has no header", error);
  memcpy(&header, part, sizeof header);
  if (!(part = take_part(rest, header.description_bytes)))
    return malformed(d, "its size is wrong", error);
  TRY(copy_sections(part, header.description_bytes, d->path.text, &d->sections, error));
  // The description holds the checksums of the sources, the weights and the tokenizer's tables.
  if (checksum((const uint8_t *)d->sections, header.description_bytes) != MODEL_FINGERPRINT)
    return fail(error, AOTPACK_UNSUPPORTED,
                "%s is not of the model that this library was compiled for. Use the file that was "
                "unpacked with its sources.",
                d->path.text);
  list_variants(d);
  return read_description(d, error);
}

static aotpack_status take_tokenizer(Tokenizer *tokenizer, const Description *d, WatchedFile *rest,
                                     aotpack_error *error) {
  size_t size = d->tokenizer->size;
  const uint8_t *part = take_part(rest, size);
  if (!part) return malformed(d, "its size is wrong", error);
  if (checksum(part, size) != d->tokenizer->checksum)
    return malformed(d, "its tokenizer's checksum is wrong", error);
  TRY(copy_sections(part, size, d->path.text, &tokenizer->sections, error));
  return read_tokenizer(tokenizer, d->path.text, error);
}

// An APK aligns its assets to only 4 bytes, and a mapping cannot be shifted within a page.
static aotpack_status copy_to_aligned_memory(WatchedFile *weights, aotpack_error *error) {
  WatchedFile copy = {.size = weights->size};
  if (!reserve(&copy.mapping, copy.size)) return out_of_memory(error);
  copy.data = memcpy(copy.mapping.data, weights->data, copy.size);
  unwatch(weights);
  *weights = copy;
  return AOTPACK_OK;
}

static aotpack_status open_file(Description *d, Location at, WatchedFile *file,
                                aotpack_error *error) {
  if (!at.folder) {
    snprintf(d->path.text, sizeof d->path.text, "the data at byte %llu of descriptor %d",
             (unsigned long long)at.offset, at.descriptor);
    return watch_range(at.descriptor, at.offset, at.length, d->path.text, file, error);
  }
  TRY(resolve_folder(at.folder, d->folder, error));
  d->path = path_of(d, "model.data");
  return watch_file(d->path.text, file, error);
}

aotpack_status load_model_data(aotpack_model *model, Location location, bool verify,
                               aotpack_error *error) {
  Description *d = &model->description;
  WatchedFile *file = &model->native.weights;  // the rest, once the tables are taken off its front
  TRY(open_file(d, location, file, error));
  TRY(take_description(d, file, error));
  TRY(take_tokenizer(&model->tokenizer, d, file, error));
  if (file->size != d->weights->size) return malformed(d, "its size is wrong", error);
  file->checksum = d->weights->checksum;
  if (verify && checksum(file->data, file->size) != file->checksum)
    return malformed(d, "its weights' checksum is wrong", error);
  return (uintptr_t)file->data % ALIGNMENT ? copy_to_aligned_memory(file, error) : AOTPACK_OK;
}
