#include "description.h"

#include <stdio.h>

// Far above any model's, and low enough that no product of sizes overflows.
enum { MAX_WIDTH = 1 << 22, MAX_AXES = 16 };
static const uint64_t MAX_BLOCK_BYTES = 1ull << 32;

static const char *const INPUT_NAMES[INPUT_KINDS] = {
    [TOKEN_IDS] = "token_ids",
    [POSITIONS] = "positions",
    [TOKEN_TYPES] = "token_types",
    [OUTPUT_ROWS] = "output_rows",
    [QUERY_STARTS] = "query_starts",
    [CU_SEQLENS] = "cu_seqlens",
    [CONTEXT_LENGTHS] = "context_lengths",
    [BLOCK_TABLE] = "block_table",
    [CACHE] = "cache",
    [STATE_SLOTS] = "state_slots",
    [STATE] = "state",
    [IMAGE_FEATURES] = "image_features",
    [IMAGE_ROWS] = "image_rows",
    [LOOKAHEAD] = "lookahead",
    [POOLED] = "pooled",
};

typedef struct {
  uint32_t number, output_width;
} ProgramRecord;

typedef struct {
  char name[28];
  uint32_t width;
} InputRecord;

Path path_of(const Description *description, const char *name) {
  Path path;
  snprintf(path.text, sizeof path.text, "%s/%s", description->folder, name);
  return path;
}

aotpack_status malformed(const Description *d, const char *reason, aotpack_error *error) {
  return damaged(d->path.text, reason, error);
}

size_t index_of(const char *name, const char *const *names, size_t count) {
  size_t index = 0;
  while (index < count && strcmp(name, names[index])) index++;
  return index;
}

static aotpack_status read_program(const Description *d, const char *name, Program *program,
                                   aotpack_error *error) {
  const ProgramRecord *record = find_record(d->sections, name, sizeof *record);
  if (!record) return AOTPACK_OK;
  char section[24];
  snprintf(section, sizeof section, "%s.inputs", name);
  ARRAY(InputRecord) inputs;
  READ_SECTION(d->sections, section, inputs);
  if (!record->output_width || record->output_width > MAX_WIDTH || inputs.count > MAX_INPUTS)
    return malformed(d, "a program's sizes are out of range", error);
  *program = (Program){record->number, record->output_width, .input_count = inputs.count};
  for (size_t i = 0; i < inputs.count; i++) {
    const InputRecord *input = &inputs.items[i];
    if (!IS_TERMINATED(input->name) || input->width > MAX_WIDTH)
      return malformed(d, "an input is out of range", error);
    bool is_later_table = strstr(input->name, "block_table_") == input->name;
    Input kind = is_later_table ? BLOCK_TABLE : index_of(input->name, INPUT_NAMES, INPUT_KINDS);
    if (kind == INPUT_KINDS)
      return fail(error, AOTPACK_UNSUPPORTED, "this library cannot make the model's input %s",
                  input->name);
    program->inputs[i] = kind;
    program->cache_groups += kind == BLOCK_TABLE;
    program->widths[kind] = input->width;
  }
  return AOTPACK_OK;
}

static aotpack_status read_model(Description *d, aotpack_error *error) {
  const ModelRecord *model = d->model = find_record(d->sections, "model", sizeof *model);
  if (!model || !IS_TERMINATED(model->platform) || !model->block_size || !model->max_model_len ||
      model->max_model_len > INT32_MAX || model->vocab_size > MAX_WIDTH ||
      model->block_bytes > MAX_BLOCK_BYTES || model->state_bytes > INT64_MAX / 2)
    return malformed(d, "the model's sizes are out of range", error);
  READ_SECTION(d->sections, "end_tokens", d->end_tokens);
  d->pools = find_record(d->sections, "pooling", 1);
  TRY(read_program(d, "encoder", &d->body, error));
  d->is_encoder = d->body.output_width;
  if (!d->is_encoder) TRY(read_program(d, "decoder", &d->body, error));
  TRY(read_program(d, "head", &d->head, error));
  if (model->block_bytes * d->body.cache_groups > MAX_BLOCK_BYTES)
    return malformed(d, "the model's sizes are out of range", error);
  bool gives_logits = !d->is_encoder && d->body.output_width == model->vocab_size;
  if (!d->body.output_width || !(d->pools || gives_logits) || d->body.widths[POSITIONS] > MAX_AXES)
    return malformed(d, "its programs do not fit the model", error);
  return AOTPACK_OK;
}

aotpack_status read_description(Description *d, aotpack_error *error) {
  TRY(read_model(d, error));
  d->weights = find_record(d->sections, "weights", sizeof(FileRecord));
  d->tokenizer = find_record(d->sections, "tokenizer", sizeof(FileRecord));
  return d->weights && d->tokenizer ? AOTPACK_OK : malformed(d, "a file has no name", error);
}
