// The calls of a model that pools: embedding, classifying and scoring.
#include "pooling/batch.h"

enum { DOCUMENTS_AT_ONCE = 256 };  // whose embeddings are in memory

static aotpack_status lacks_task(const aotpack_model *model, const char *task,
                                 aotpack_error *error) {
  return fail(error, AOTPACK_UNSUPPORTED, "this model %s, and does not %s", task_of(&model->pooler),
              task);
}

static aotpack_status pool_prompts(aotpack_model *model, PoolingInputs inputs, size_t count,
                                   const char *name, float *results, size_t capacity,
                                   aotpack_error *error) {
  size_t width = result_width(&model->pooler);
  if (count && !inputs.prompts)
    return fail(error, AOTPACK_INVALID_ARGUMENT, "the prompt must not be NULL");
  if ((results ? capacity : 0) / width < count)
    return fail(error, AOTPACK_INVALID_ARGUMENT, "%s must have room for %zu floats%s", name, width,
                inputs.name ? " for each prompt" : "");
  TRY(acquire(model, error));
  aotpack_status status = pool_inputs(model, &inputs, (Span){0, count}, results, error);
  model->busy = false;
  return status;
}

static aotpack_status check_model(const aotpack_model *model, aotpack_error *error) {
  return model ? AOTPACK_OK : fail(error, AOTPACK_INVALID_ARGUMENT, "model must not be NULL");
}

aotpack_status aotpack_embed(aotpack_model *model, const aotpack_prompt *prompt, float *embedding,
                             size_t capacity, aotpack_error *error) {
  TRY(check_model(model, error));
  if (!model->pooler.embedding_width) return lacks_task(model, "embed", error);
  PoolingInputs inputs = {.prompts = prompt};
  return pool_prompts(model, inputs, 1, "embedding", embedding, capacity, error);
}

aotpack_status aotpack_embed_batch(aotpack_model *model, const aotpack_prompt *prompts,
                                   size_t count, float *embeddings, size_t capacity,
                                   aotpack_error *error) {
  TRY(check_model(model, error));
  if (!model->pooler.embedding_width) return lacks_task(model, "embed", error);
  PoolingInputs inputs = {"prompt", .prompts = prompts};
  return pool_prompts(model, inputs, count, "embeddings", embeddings, capacity, error);
}

aotpack_status aotpack_classify(aotpack_model *model, const aotpack_prompt *prompts, size_t count,
                                float *scores, size_t capacity, aotpack_error *error) {
  TRY(check_model(model, error));
  if (!model->pooler.label_count) return lacks_task(model, "classify", error);
  PoolingInputs inputs = {"prompt", .prompts = prompts};
  return pool_prompts(model, inputs, count, "scores", scores, capacity, error);
}

// The query is normalized already.
static float cosine(const float *query, float *document, size_t width) {
  activate(NORMALIZE, document, width);
  double sum = 0;
  for (size_t i = 0; i < width; i++) sum += (double)query[i] * document[i];
  return sum;
}

// `vectors` has room for the query's embedding, and then for those of some documents.
static aotpack_status score_by_cosine(aotpack_model *model, const char *query,
                                      const char *const *documents, size_t count, float *vectors,
                                      float *scores, aotpack_error *error) {
  size_t width = model->pooler.embedding_width;
  TRY(pool_inputs(model, &(PoolingInputs){"query", .texts = &query}, (Span){0, 1}, vectors, error));
  activate(NORMALIZE, vectors, width);
  PoolingInputs inputs = {"document", .texts = documents};
  for (size_t start = 0, end; start < count; start = end) {
    end = min_size(count, start + DOCUMENTS_AT_ONCE);
    TRY(pool_inputs(model, &inputs, (Span){start, end}, vectors + width, error));
    for (size_t i = start; i < end; i++)
      scores[i] = cosine(vectors, vectors + (1 + i - start) * width, width);
  }
  return AOTPACK_OK;
}

static aotpack_status score(aotpack_model *model, const char *query, const char *const *documents,
                            size_t count, float *scores, aotpack_error *error) {
  size_t width = model->pooler.embedding_width;
  if (!width) {
    PoolingInputs pairs = {"the query with document", .texts = documents, .query = query};
    return pool_inputs(model, &pairs, (Span){0, count}, scores, error);
  }
  float *vectors = calloc(1 + min_size(count, DOCUMENTS_AT_ONCE), width * sizeof *vectors);
  if (!vectors) return out_of_memory(error);
  aotpack_status status = score_by_cosine(model, query, documents, count, vectors, scores, error);
  free(vectors);
  return status;
}

aotpack_status aotpack_score(aotpack_model *model, const char *query, const char *const *documents,
                             size_t count, float *scores, aotpack_error *error) {
  TRY(check_model(model, error));
  if (model->pooler.label_count > 1)
    return fail(error, AOTPACK_UNSUPPORTED,
                "this model has %zu labels, and only one with a single label scores",
                model->pooler.label_count);
  if (!result_width(&model->pooler)) return lacks_task(model, "score", error);
  if (!query || (count && !(documents && scores)))
    return fail(error, AOTPACK_INVALID_ARGUMENT, "query, documents and scores must not be NULL");
  TRY(acquire(model, error));
  aotpack_status status = score(model, query, documents, count, scores, error);
  model->busy = false;
  return status;
}
