#include "chat.h"

aotpack_status load_chat(Chat *chat, const Description *d, aotpack_error *error) {
  (void)d, (void)error;
  chat->refusal = "its folder has no forms of turns";
  return AOTPACK_OK;
}

aotpack_status render_chat(const Chat *chat, const Message *messages, size_t count,
                           aotpack_thinking thinking, PromptText *text, aotpack_error *error) {
  (void)messages, (void)count, (void)thinking, (void)text;
  return fail(error, AOTPACK_UNSUPPORTED, "this model takes no messages: %s", chat->refusal);
}
