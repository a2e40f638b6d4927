#include "pooling/pooler.h"

static const char *const POOLING_NAMES[POOLINGS] = {
    [CLS] = "cls",
    [LAST] = "last",
    [MEAN] = "mean",
    [MEAN_SQRT_LENGTH] = "mean_sqrt_length",
    [WEIGHTED_MEAN] = "weighted_mean",
    [MAXIMUM] = "max",
};

static const char *const ACTIVATION_NAMES[ACTIVATIONS] = {
    [IDENTITY] = "none",
    [NORMALIZE] = "normalize",
    [SIGMOID] = "sigmoid",
    [SOFTMAX] = "softmax",
};

typedef struct {
  char task[24], method[24], activation[24];
} PoolingRecord;

static aotpack_status read_embedding(Pooler *p, const Description *d, aotpack_error *error) {
  const uint32_t *truncate_dim = find_record(d->sections, "truncate_dim", sizeof *truncate_dim);
  p->embedding_width = truncate_dim ? *truncate_dim : p->whole_width;
  if (p->embedding_width && p->embedding_width <= p->whole_width) return AOTPACK_OK;
  return malformed(d, "the embedding's width is out of range", error);
}

static aotpack_status read_labels(Pooler *p, const Description *d, aotpack_error *error) {
  ARRAY(char) names;
  READ_SECTION(d->sections, "labels", names);
  if (!names.count)
    return fail(error, AOTPACK_UNSUPPORTED,
                "this classifier's folder has no labels. Unpack it with a later aotpack.");
  size_t count = 0;
  for (size_t i = 0; i < names.count; i++) count += !names.items[i];
  if (count != p->whole_width) return malformed(d, "the labels do not fit the model", error);
  if (!(p->labels = calloc(count, sizeof *p->labels))) return out_of_memory(error);
  for (const char *name = names.items; p->label_count < count; name += strlen(name) + 1)
    p->labels[p->label_count++] = name;
  return AOTPACK_OK;
}

static aotpack_status read_pooling(Pooler *p, const Description *d, aotpack_error *error) {
  const PoolingRecord *record = find_record(d->sections, "pooling", sizeof *record);
  if (!record) return malformed(d, "its pooling is not whole", error);
  if (!IS_TERMINATED(record->task) || !IS_TERMINATED(record->method) ||
      !IS_TERMINATED(record->activation))
    return malformed(d, "the pooling's names have no end", error);
  p->pooling = index_of(record->method, POOLING_NAMES, POOLINGS);
  p->activation = index_of(record->activation, ACTIVATION_NAMES, ACTIVATIONS);
  if (p->pooling == POOLINGS || p->activation == ACTIVATIONS)
    return fail(error, AOTPACK_UNSUPPORTED, "this library cannot pool by %s and then %s",
                record->method, record->activation);
  p->whole_width = (d->head.output_width ? d->head : d->body).output_width;
  if (!strcmp(record->task, "embed")) return read_embedding(p, d, error);
  if (!strcmp(record->task, "classify")) return read_labels(p, d, error);
  return fail(error, AOTPACK_UNSUPPORTED,
              "this model's task is to %s, which only the Python runtime does", record->task);
}

static aotpack_status read_default_prompt(Pooler *p, const Description *d, aotpack_error *error) {
  ARRAY(char) prompt;
  READ_SECTION(d->sections, "default_prompt", prompt);
  if (!prompt.count) return AOTPACK_OK;
  const uint32_t *pooled_from = find_record(d->sections, "pooled_from", sizeof *pooled_from);
  if (prompt.items[prompt.count - 1] || !pooled_from)
    return malformed(d, "the default prompt is not whole", error);
  if (strlen(prompt.items) + 1 < prompt.count)
    return fail(error, AOTPACK_UNSUPPORTED, "this library cannot take a NUL in a default prompt");
  p->default_prompt = prompt.items;
  p->pooled_from = *pooled_from;
  return AOTPACK_OK;
}

aotpack_status load_pooler(Pooler *p, const Description *d, aotpack_error *error) {
  if (!d->pools) return AOTPACK_OK;
  TRY(read_pooling(p, d, error));
  return read_default_prompt(p, d, error);
}

void free_pooler(Pooler *p) { free(p->labels); }
