// Writes messages in the forms that build/library_chat.py derived from the model's chat template.
#pragma once

#include "description.h"
#include "prompt_text.h"

typedef struct {
  const char *refusal;  // why the model takes no messages, or NULL
} Chat;

aotpack_status load_chat(Chat *chat, const Description *description, aotpack_error *error);

// A caller's message, once its structs are read. Its role and its text are not checked yet.
typedef struct {
  const char *role, *text;      // neither is NULL
  const aotpack_image *images;  // a clip is one that has frames
  size_t image_count;
} Message;

// Appends what the template would write, up to where the assistant's answer begins. Each picture
// and clip leaves its placeholder, as markup.
aotpack_status render_chat(const Chat *chat, const Message *messages, size_t count,
                           aotpack_thinking thinking, PromptText *text, aotpack_error *error);
