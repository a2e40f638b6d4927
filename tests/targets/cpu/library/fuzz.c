// Fuzzes plain text, with the mode "text" for text that is damaged.
#include <limits.h>

#include "fuzzing.h"
#include "tokenizer/detokenizer.h"

static const char TEXT[] =
    "It's  e\xcc\xa3\xcc\x82 \xed\x95\x9c 12345<|im_end|>\r\n the rain! <mask></s>in \xef\xac\x86 "
    "\xf0\x9f\x98\x80_\xf4\x8f\xbf\xbf";

static int ignore(const aotpack_token *token, void *context) {
  (void)context;
  return token->text[token->text_bytes];
}

static aotpack_status pool(aotpack_model *model, aotpack_prompt prompt, aotpack_error *error) {
  enum { ROOM = 1024 };
  const aotpack_info *info = aotpack_describe(model);
  aotpack_prompt prompts[] = {prompt, prompt};
  float results[ROOM];
  for (size_t i = 0; i < info->label_count; i++) results[0] = strlen(info->labels[i]);
  TRY((info->label_count ? aotpack_classify : aotpack_embed_batch)(model, prompts, 2, results, ROOM,
                                                                   error));
  if (info->label_count > 1 || !info->takes_text) return AOTPACK_OK;
  return aotpack_score(model, "a query", (const char *[]){TEXT, "a b c"}, 2, results, error);
}

static aotpack_status use_model(const char *folder) {
  aotpack_model *model;
  aotpack_error error;
  aotpack_options options = {.size = sizeof options, .threads = 1};
  TRY(aotpack_open(folder, &options, &model, &error));
  const aotpack_info *info = aotpack_describe(model);
  aotpack_prompt prompt = {.size = sizeof prompt, .text = TEXT};
  if (!info->takes_text)
    prompt = (aotpack_prompt){sizeof prompt, .token_ids = (int32_t[]){5, 6}, .token_count = 2};
  aotpack_sampling sampling = {sizeof sampling, 2, 1, 1, below(2) * 5, below(3) / 2.f,
                               .seed = random()};
  aotpack_status status = info->embedding_width || info->label_count
                              ? pool(model, prompt, &error)
                              : aotpack_generate(model, &prompt, &sampling, ignore, NULL, &error);
  aotpack_close(model);
  return status;
}

static aotpack_status use_tokenizer(const char *path, const char *text) {
  Tokenizer tokenizer = {};
  Detokenizer detokenizer = {};
  Tokens tokens = {}, pair = {}, types = {};
  PromptText texts[2] = {};
  size_t size = strlen(text), markup = below(2) ? size : below(size + 1);
  append_markup(&texts[0], text, markup);
  append_literal(&texts[0], text + markup, size - markup);
  aotpack_error error;
  aotpack_status status = load_tokenizer(&tokenizer, path, &error);
  if (status == AOTPACK_OK) status = encode_text(&tokenizer, &texts[0], true, &tokens, &error);
  if (status == AOTPACK_OK) status = encode_pair(&tokenizer, texts, &pair, &types, &error);
  if (tokens.count) follow_prompt(&detokenizer, &tokenizer, tokens.items[0]);
  for (size_t i = 0; i < tokens.count; i++) {
    detokenize(&detokenizer, &tokenizer, tokens.items[i], false);
    detokenize(&detokenizer, &tokenizer, (int32_t)below(600) - 10, !below(8));
  }
  free(tokens.items);
  free(pair.items);
  free(types.items);
  free_prompt_text(&texts[0]);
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

aotpack_status fuzz_once(const char *mode, const char *folder) {
  char path[PATH_MAX], other[PATH_MAX];
  snprintf(path, sizeof path, "%s/cpu/tokenizer.bin", folder);
  if (!strcmp(mode, "text")) return use_damaged_text(path);
  // A folder may hold a tokenizer and no model.
  FILE *description = fopen(strcat(strcpy(other, folder), "/model.bin"), "rb");
  if (description) fclose(description);
  return description && strcmp(mode, "tokenizer") ? use_model(folder) : use_tokenizer(path, TEXT);
}
