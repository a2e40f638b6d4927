// The folder that `aotpack unpack` writes, which holds the model's code too.
#include "base/checksum.h"
#include "storage.h"

// As build/toolchain.py names them.
#if defined(_WIN32)
static const char PLATFORM[] = "windows-x86_64";
#elif defined(__APPLE__)
static const char PLATFORM[] = "macos-arm64";
#elif defined(__aarch64__)
static const char PLATFORM[] = "linux-aarch64";
#else
static const char PLATFORM[] = "linux-x86_64";
#endif

static aotpack_status check_file(const Description *d, const FileRecord *record, bool verify,
                                 aotpack_error *error) {
  if (!IS_TERMINATED(record->path)) return malformed(d, "a file has no name", error);
  Path path = path_of(d, record->path);
  Mapping file;
  TRY(map_file(path.text, &file, error));
  const char *fault = NULL;
  if (file.size != record->size)
    fault = "its size is wrong";
  else if (verify && checksum(file.data, file.size) != record->checksum)
    fault = "its checksum is wrong";
  unmap(&file);
  return fault ? damaged(path.text, fault, error) : AOTPACK_OK;
}

static aotpack_status read_variants(Description *d, bool verify, aotpack_error *error) {
  READ_SECTION(d->sections, "variants", d->variants);
  if (!d->variants.count) return malformed(d, "it lists no code", error);
  for (size_t i = 0; i < d->variants.count; i++) {
    const VariantRecord *variant = &d->variants.items[i];
    if (!IS_TERMINATED(variant->name) || !IS_TERMINATED(variant->features))
      return malformed(d, "a variant's names have no end", error);
    TRY(check_file(d, &variant->file, verify, error));
  }
  // Given code for another architecture, dlopen would report a missing file.
  if (strcmp(d->model->platform, PLATFORM))
    return fail(error, AOTPACK_UNSUPPORTED, "%s is for %s. Build and unpack it with --platform %s.",
                d->folder, d->model->platform, PLATFORM);
  return AOTPACK_OK;
}

aotpack_status load_model_data(aotpack_model *model, Location location, bool verify,
                               aotpack_error *error) {
  if (!location.folder)
    return fail(error, AOTPACK_UNSUPPORTED,
                "aotpack_open_fd needs the static library that `aotpack unpack --sources` gives. "
                "This one loads the model's code from a folder: use aotpack_open.");
  Description *d = &model->description;
  // Resolved once, so that all files come from one folder even if the cwd changes.
  TRY(resolve_folder(location.folder, d->folder, error));
  d->path = path_of(d, "model.bin");
  TRY(load_sections(d->path.text, &d->sections, error));
  TRY(read_description(d, error));
  TRY(check_file(d, d->weights, verify, error));
  TRY(check_file(d, d->tokenizer, true, error));
  TRY(read_variants(d, verify, error));
  TRY(load_tokenizer(&model->tokenizer, path_of(d, d->tokenizer->path).text, error));
  TRY(watch_file(path_of(d, d->weights->path).text, &model->native.weights, error));
  model->native.weights.checksum = d->weights->checksum;
  return AOTPACK_OK;
}
