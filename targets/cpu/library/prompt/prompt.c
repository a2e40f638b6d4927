#include "prompt/prompt.h"

#include "vision/media_text.h"

enum { MAX_MESSAGES = 1 << 20, MAX_IMAGES = 1 << 16 };

typedef struct {
  aotpack_prompt prompt;
  LIST(Message) messages;
  LIST(aotpack_image) images;  // of all messages, in order
  PromptText text, expanded;   // before and after the placeholders are replaced
  size_t most_media_tokens;
} Reader;

bool gets_default_prompt(const aotpack_model *model, const aotpack_prompt *prompt) {
  return model->pooler.default_prompt && prompt->text && !prompt->verbatim;
}

static aotpack_status read_images(Reader *reader, const aotpack_image *images, size_t count,
                                  aotpack_error *error) {
  if (count && !images) return fail(error, AOTPACK_INVALID_ARGUMENT, "images must not be NULL");
  if (count > MAX_IMAGES - reader->images.count)
    return fail(error, AOTPACK_TOO_LONG, "a prompt takes at most %d images", MAX_IMAGES);
  for (size_t i = 0; i < count; i++) {
    aotpack_image image;
    TRY(read_struct(item_of(images, i), &image, sizeof image, sizeof image, "image", error));
    APPEND(&reader->images, image);
  }
  return reader->images.failed ? out_of_memory(error) : AOTPACK_OK;
}

static aotpack_status read_messages(Reader *reader, aotpack_error *error) {
  const aotpack_prompt *prompt = &reader->prompt;
  if (!prompt->message_count || prompt->message_count > MAX_MESSAGES)
    return fail(error, AOTPACK_INVALID_ARGUMENT, "message_count must be from 1 to %d",
                MAX_MESSAGES);
  for (size_t i = 0; i < prompt->message_count; i++) {
    aotpack_message m;
    TRY(read_struct(item_of(prompt->messages, i), &m, sizeof m, sizeof m, "message", error));
    if (!m.role) return fail(error, AOTPACK_INVALID_ARGUMENT, "messages[%zu] has no role", i);
    TRY(read_images(reader, m.images, m.image_count, error));
    APPEND(&reader->messages, ((Message){m.role, m.text ? m.text : "", NULL, m.image_count}));
  }
  if (reader->messages.failed) return out_of_memory(error);
  // The list of images has stopped moving only now.
  for (size_t i = 0, first = 0; first < reader->images.count; i++) {
    reader->messages.items[i].images = reader->images.items + first;
    first += reader->messages.items[i].image_count;
  }
  return AOTPACK_OK;
}

static aotpack_status write_text(const aotpack_model *model, Reader *reader, aotpack_error *error) {
  const aotpack_prompt *prompt = &reader->prompt;
  if (prompt->messages) {
    TRY(render_chat(&model->chat, reader->messages.items, reader->messages.count, prompt->thinking,
                    &reader->text, error));
  } else {
    // They are tokenized as one text, since a token may span the two.
    const char *prefix = gets_default_prompt(model, prompt) ? model->pooler.default_prompt : "";
    append_markup(&reader->text, prefix, strlen(prefix));
    append_markup(&reader->text, prompt->text, strlen(prompt->text));
  }
  return ran_out_of_memory(&reader->text) ? out_of_memory(error) : AOTPACK_OK;
}

static aotpack_status tokenize(const aotpack_model *model, Reader *reader, Sequence *sequence,
                               aotpack_error *error) {
  const aotpack_prompt *prompt = &reader->prompt;
  Tokens *tokens = &sequence->tokens;
  if (!!prompt->text + !!prompt->token_ids + !!prompt->messages != 1)
    return fail(error, AOTPACK_INVALID_ARGUMENT,
                "a prompt must have either text or token_ids, or else messages");
  if (prompt->image_count && !prompt->text)
    return fail(error, AOTPACK_INVALID_ARGUMENT, "a prompt's own images go only with its text");
  if (prompt->token_ids) {
    for (size_t i = 0; i < prompt->token_count; i++) APPEND(tokens, prompt->token_ids[i]);
    if (tokens->failed) return out_of_memory(error);
  } else {
    TRY(prompt->messages ? read_messages(reader, error)
                         : read_images(reader, prompt->images, prompt->image_count, error));
    TRY(read_media(&model->vision, reader->images.items, reader->images.count,
                   reader->most_media_tokens, &sequence->media, error));
    TRY(write_text(model, reader, error));
    TRY(expand_placeholders(&model->vision, &sequence->media, &reader->text, &reader->expanded,
                            error));
    bool framed = prompt->text && !prompt->verbatim;
    TRY(encode_text(&model->tokenizer, &reader->expanded, framed, tokens, error));
  }
  for (size_t i = 0; i < tokens->count; i++)
    if ((uint32_t)tokens->items[i] >= model->info.vocab_size)
      return fail(error, AOTPACK_INVALID_ARGUMENT,
                  "the prompt holds %d, and token ids run from 0 to %u", tokens->items[i],
                  model->info.vocab_size - 1);
  return place_pieces(&model->vision, &sequence->media, tokens, &sequence->pieces, error);
}

static aotpack_status read_any_length(const aotpack_model *model, const aotpack_prompt *given,
                                      size_t most_media_tokens, Sequence *sequence,
                                      aotpack_error *error) {
  Reader reader = {.most_media_tokens = most_media_tokens};
  TRY(read_struct(given, &reader.prompt, offsetof(aotpack_prompt, messages), sizeof reader.prompt,
                  "prompt", error));
  if (reader.prompt.reserved) return refuse_new_field("prompt", error);
  aotpack_status status = tokenize(model, &reader, sequence, error);
  free(reader.messages.items);
  free(reader.images.items);
  free_prompt_text(&reader.text);
  free_prompt_text(&reader.expanded);
  return status;
}

aotpack_status read_prompt(const aotpack_model *model, const aotpack_prompt *prompt, size_t room,
                           Sequence *sequence, aotpack_error *error) {
  TRY(read_any_length(model, prompt, model->info.max_model_len, sequence, error));
  size_t length = sequence->tokens.count;
  if (!length) return fail(error, AOTPACK_INVALID_ARGUMENT, "the prompt is empty");
  if (length + room > model->info.max_model_len)
    return fail(error, AOTPACK_TOO_LONG, "the prompt has %zu tokens, and there is room for %zu",
                length, model->info.max_model_len - room);
  digest_pieces(&model->vision, &sequence->media, &sequence->pieces);
  return AOTPACK_OK;
}

aotpack_status aotpack_tokenize(const aotpack_model *model, const aotpack_prompt *prompt,
                                int32_t *token_ids, size_t capacity, size_t *count,
                                aotpack_error *error) {
  if (!model || !count || (capacity && !token_ids))
    return fail(error, AOTPACK_INVALID_ARGUMENT, "model, token_ids and count must not be NULL");
  Sequence sequence = {};
  size_t longest = model->description.model->max_model_len;
  aotpack_status status = read_any_length(model, prompt, longest, &sequence, error);
  *count = status == AOTPACK_OK ? sequence.tokens.count : 0;
  for (size_t i = 0; i < min_size(*count, capacity); i++) token_ids[i] = sequence.tokens.items[i];
  free_sequence(&sequence);
  return status;
}
