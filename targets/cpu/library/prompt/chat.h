// Writes messages in the forms that the builder derived from the model's chat template.
// build/tables/chat_forms.py explains the table, and walks it in the same way to check it.
#pragma once

#include "description.h"
#include "prompt/prompt_text.h"

typedef struct {
  uint8_t has_system, place, previous, part;
} Joint;

typedef struct {
  uint8_t left, right;
} Trim;

// In these records, a text is an offset into the chat's strings.
typedef struct {
  Joint joint;
  Trim trim, system_trim;
  uint32_t markup;
} FormRecord;

typedef struct {
  uint32_t traits, role, phrase, reason;
} RefusalRecord;

typedef struct {
  uint32_t end, strip_after;
} ReasoningRecord;

typedef struct {
  ARRAY(FormRecord) forms;
  ARRAY(RefusalRecord) refusals;
  const ReasoningRecord *reasoning;
} ChatForms;

typedef struct {
  const char *refusal;  // why the model takes no messages, or NULL
  ARRAY(char) strings;
  ChatForms by_thinking[AOTPACK_THINKING_OFF + 1];
} Chat;

aotpack_status load_chat(Chat *chat, const Description *description, aotpack_error *error);

// A caller's message, once its structs are read. Its role and its text are not checked yet.
typedef struct {
  const char *role, *text;      // neither is NULL
  const aotpack_image *images;  // a clip is one that has frames
  size_t image_count;
} Message;

// Appends what the template would write, up to where the assistant's answer begins. Each picture
// and clip leaves its placeholder, as markup. `count` is at least 1.
aotpack_status render_chat(const Chat *chat, const Message *messages, size_t count,
                           aotpack_thinking thinking, PromptText *text, aotpack_error *error);
