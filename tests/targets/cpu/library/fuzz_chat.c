// Fuzzes messages, stop strings and penalties. The mode "random" makes all of them up.
#include <math.h>
#include <stdbool.h>

#include "fuzzing.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define ONE_OF(array) (array)[below(COUNT(array))]

enum { MOST = 5 };

// On the heap and no longer than it has to be, so that the sanitizer sees a read past either end.
static char *random_text(void) {
  static const char *const PIECES[] = {"a",          "e",
                                       "in",         " ",
                                       "\n",         "\xe2\x80\x83",
                                       "\xc2\xa0",   "\xe4\xb8\xad",
                                       "</think>",   "</think",
                                       "<|im_end|>", "\1",
                                       "\x1c",       "<tool_response>",
                                       "t",          "\xef\xbf\xbd"};
  char text[128] = "";
  for (int pieces = below(6); pieces--;) strcat(text, ONE_OF(PIECES));
  if (*text && !below(40)) text[below(strlen(text))] = random();
  return strdup(text);
}

static float random_penalty(void) {
  static const float ODD[] = {NAN, INFINITY, -3, 1e-6f, 1e6f, 1e-30f};
  return below(30) ? below(5) / 2.f : ONE_OF(ODD);
}

static int check_text(const aotpack_token *token, void *context) {
  (void)context;
  if (token->text[token->text_bytes] || (*token->text & 0xc0) == 0x80) abort();
  return 0;
}

static aotpack_status chat(aotpack_model *model, const aotpack_message *messages, size_t count,
                           aotpack_sampling sampling, aotpack_thinking thinking) {
  aotpack_prompt prompt = {sizeof prompt, .messages = messages, .message_count = count,
                           .thinking = thinking};
  aotpack_error error;
  sampling.size = sizeof sampling;
  return aotpack_generate(model, &prompt, &sampling, check_text, NULL, &error);
}

static aotpack_status chat_at_random(aotpack_model *model) {
  static const char *const ROLES[] = {"user", "assistant", "system", "", NULL};
  static const uint8_t PIXELS[32 * 32 * 3], *const FRAMES[] = {PIXELS, PIXELS};
  const aotpack_image images[] = {
      {sizeof *images, 32, 32, .pixels = PIXELS},
      {sizeof *images, 32, 32, .frames = FRAMES, .frame_count = 2, .fps = 1}};
  aotpack_message messages[MOST];
  char *stops[MOST];
  size_t count = 1 + below(MOST), first = below(2);
  for (size_t i = 0; i < MOST; i++) {
    const char *role = !below(12) ? ONE_OF(ROLES) : ROLES[i < first ? 2 : (i - first) % 2];
    messages[i] = (aotpack_message){sizeof *messages, role, below(20) ? random_text() : NULL,
                                    images, below(12) ? 0 : below(3)};
    stops[i] = random_text();
  }
  aotpack_sampling sampling = {.max_tokens = 1 + below(6),
                               .temperature = below(2),
                               .seed = random(),
                               .repetition_penalty = random_penalty(),
                               .presence_penalty = -random_penalty(),
                               .frequency_penalty = random_penalty(),
                               .model_defaults = below(2),
                               .stop = below(50) ? (const char *const *)stops : NULL,
                               .stop_count = below(3)};
  aotpack_status status = chat(model, messages, count, sampling, below(50) ? below(3) : below(9));
  for (size_t i = 0; i < MOST; i++) {
    free((char *)messages[i].text);
    free(stops[i]);
  }
  return status;
}

static aotpack_status chat_as_usual(aotpack_model *model) {
  const aotpack_message messages[] = {{sizeof *messages, "system", .text = " S "},
                                      {sizeof *messages, "user", .text = "Q"},
                                      {sizeof *messages, "assistant", .text = "T</think>\nA"},
                                      {sizeof *messages, "user", .text = "R\n"}};
  aotpack_sampling sampling = {.max_tokens = 2,
                               .frequency_penalty = 1,
                               .model_defaults = 1,
                               .stop = (const char *[]){"aa", "\xef\xbf\xbd!"},
                               .stop_count = 2};
  size_t first = below(2);
  return chat(model, messages + first, COUNT(messages) - first, sampling, below(3));
}

aotpack_status fuzz_once(const char *mode, const char *folder) {
  aotpack_model *model;
  aotpack_options options = {.size = sizeof options, .threads = 1};
  aotpack_status status = aotpack_open(folder, &options, &model, NULL);
  if (status == AOTPACK_OK)
    status = strcmp(mode, "random") ? chat_as_usual(model) : chat_at_random(model);
  aotpack_close(model);
  return status;
}
