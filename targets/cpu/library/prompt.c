// Turns text or token ids into a prompt that is safe to run.
#include "model.h"

bool gets_default_prompt(const aotpack_model *model, const aotpack_prompt *prompt) {
  return model->description.default_prompt && prompt->text && !prompt->verbatim;
}

// They are tokenized as one text, since a token may span the two.
static aotpack_status encode_after_default(const aotpack_model *model, const char *text,
                                           Tokens *tokens, aotpack_error *error) {
  const char *prefix = model->description.default_prompt;
  char *joined = malloc(strlen(prefix) + strlen(text) + 1);
  if (!joined) return out_of_memory(error);
  strcat(strcpy(joined, prefix), text);
  aotpack_status status = encode_text(&model->tokenizer, joined, true, tokens, error);
  free(joined);
  return status;
}

aotpack_status read_prompt(const aotpack_model *model, const aotpack_prompt *given, Tokens *tokens,
                           aotpack_error *error) {
  aotpack_prompt prompt;
  TRY(read_struct(given, &prompt, sizeof prompt, "prompt", error));
  if (!prompt.text == !prompt.token_ids)
    return fail(error, AOTPACK_INVALID_ARGUMENT, "a prompt must have either text or token_ids");
  if (gets_default_prompt(model, &prompt)) {
    TRY(encode_after_default(model, prompt.text, tokens, error));
  } else if (prompt.text) {
    TRY(encode_text(&model->tokenizer, prompt.text, !prompt.verbatim, tokens, error));
  } else {
    for (size_t i = 0; i < prompt.token_count; i++) APPEND(tokens, prompt.token_ids[i]);
    if (tokens->failed) return out_of_memory(error);
  }
  for (size_t i = 0; i < tokens->count; i++)
    if ((uint32_t)tokens->items[i] >= model->info.vocab_size)
      return fail(error, AOTPACK_INVALID_ARGUMENT,
                  "the prompt holds %d, and token ids run from 0 to %u", tokens->items[i],
                  model->info.vocab_size - 1);
  return AOTPACK_OK;
}

aotpack_status read_fitting_prompt(const aotpack_model *model, const aotpack_prompt *prompt,
                                   size_t room, Tokens *tokens, aotpack_error *error) {
  TRY(read_prompt(model, prompt, tokens, error));
  if (!tokens->count) return fail(error, AOTPACK_INVALID_ARGUMENT, "the prompt is empty");
  if (tokens->count + room > model->info.max_model_len)
    return fail(error, AOTPACK_TOO_LONG, "the prompt has %zu tokens, and there is room for %zu",
                tokens->count, model->info.max_model_len - room);
  return AOTPACK_OK;
}

aotpack_status aotpack_tokenize(const aotpack_model *model, const aotpack_prompt *prompt,
                                int32_t *token_ids, size_t capacity, size_t *count,
                                aotpack_error *error) {
  if (!model || !count || (capacity && !token_ids))
    return fail(error, AOTPACK_INVALID_ARGUMENT, "model, token_ids and count must not be NULL");
  Tokens tokens = {};
  aotpack_status status = read_prompt(model, prompt, &tokens, error);
  *count = status == AOTPACK_OK ? tokens.count : 0;
  for (size_t i = 0; i < min_size(*count, capacity); i++) token_ids[i] = tokens.items[i];
  free(tokens.items);
  return status;
}
