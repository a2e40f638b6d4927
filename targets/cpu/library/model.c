// Opens, resets and closes a handle.
#include "model.h"

#include "cores.h"
#include "storage.h"

enum { MAX_THREADS = 1024 };

static aotpack_status load(aotpack_model *model, Location location, aotpack_options options,
                           aotpack_error *error) {
  Description *d = &model->description;
  TRY(load_model_data(model, location, options.verify_checksums, error));
  if (options.max_model_len > d->model->max_model_len)
    return fail(error, AOTPACK_INVALID_ARGUMENT, "max_model_len is %u, and the model's own is %u",
                options.max_model_len, d->model->max_model_len);
  TRY(load_chat(&model->chat, d, error));
  TRY(load_vision(&model->vision, d, error));
  TRY(load_pooler(&model->pooler, d, error));
  uint32_t threads = options.threads ? options.threads : min_size(usable_cores(""), MAX_THREADS);
  TRY(native_open(&model->native, d, options.variant, threads, error));
  model->native.cancellation = (Cancellation){options.should_cancel, options.cancel_context};

  uint32_t length = options.max_model_len ? options.max_model_len : d->model->max_model_len;
  size_t blocks = d->body.cache_groups * blocks_for(model, length);
  model->info = (aotpack_info){
      .size = sizeof model->info,
      .takes_text = !model->tokenizer.refusal,
      .vocab_size = d->model->vocab_size,
      .max_model_len = length,
      .embedding_width = model->pooler.embedding_width,
      .cache_bytes = blocks * d->model->block_bytes + d->model->state_bytes,
      .variant = model->native.variant->name,
      .takes_messages = !model->tokenizer.refusal && !model->chat.refusal,
      .takes_images = !model->tokenizer.refusal && !model->vision.refusal,
      .takes_clips = !model->tokenizer.refusal && !model->vision.clip_refusal,
      .label_count = model->pooler.label_count,
      .labels = model->pooler.labels,
  };
  return AOTPACK_OK;
}

static aotpack_status open_at(Location location, const aotpack_options *given,
                              aotpack_model **model, aotpack_error *error) {
  aotpack_options options;
  TRY(read_struct(given, &options, offsetof(aotpack_options, should_cancel), sizeof options,
                  "options", error));
  if (options.threads > MAX_THREADS)
    return fail(error, AOTPACK_INVALID_ARGUMENT, "threads must be at most %d", MAX_THREADS);
  aotpack_model *opened = calloc(1, sizeof *opened);
  if (!opened) return out_of_memory(error);
  aotpack_status status = load(opened, location, options, error);
  if (status == AOTPACK_OK)
    *model = opened;
  else
    aotpack_close(opened);
  return status;
}

aotpack_status aotpack_open(const char *folder, const aotpack_options *options,
                            aotpack_model **model, aotpack_error *error) {
  if (model) *model = NULL;
  if (!folder || !model)
    return fail(error, AOTPACK_INVALID_ARGUMENT, "folder and model must not be NULL");
  return open_at((Location){.folder = folder}, options, model, error);
}

aotpack_status aotpack_open_fd(int descriptor, uint64_t offset, uint64_t length,
                               const aotpack_options *options, aotpack_model **model,
                               aotpack_error *error) {
  if (!model) return fail(error, AOTPACK_INVALID_ARGUMENT, "model must not be NULL");
  *model = NULL;
  return open_at((Location){NULL, descriptor, offset, length}, options, model, error);
}

const aotpack_info *aotpack_describe(const aotpack_model *model) {
  return model ? &model->info : NULL;
}

aotpack_status acquire(aotpack_model *model, aotpack_error *error) {
  if (!model) return fail(error, AOTPACK_INVALID_ARGUMENT, "model must not be NULL");
  if (atomic_exchange(&model->busy, true))
    return fail(error, AOTPACK_BUSY, "another call on this handle has not returned");
  return AOTPACK_OK;
}

static void free_buffers(aotpack_model *model) {
  free_conversation(&model->conversation);
  unmap(&model->cache);
  unmap(&model->state);
  unmap(&model->inputs);
  unmap(&model->output);
  unmap(&model->native.workspace);
}

aotpack_status aotpack_reset(aotpack_model *model, aotpack_error *error) {
  TRY(acquire(model, error));
  free_buffers(model);
  model->busy = false;
  return AOTPACK_OK;
}

void aotpack_close(aotpack_model *model) {
  if (!model) return;
  free_buffers(model);
  native_close(&model->native);
  free_pooler(&model->pooler);
  free(model->tokenizer.sections);
  free(model->description.sections);
  free(model);
}
