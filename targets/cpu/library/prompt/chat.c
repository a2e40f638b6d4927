#include "prompt/chat.h"

#include <stdio.h>
#include <time.h>

#include "base/substring.h"

// These enums must match those of build/tables/chat_forms.py.
typedef enum { SYSTEM, USER, ASSISTANT, ROLES } Role;
enum { PART_EDGE, PART_USER, PART_ASSISTANT, PART_PICTURE, PART_CLIP };
enum { WITHIN_TURN, NEW_TURN, LAST_TURN };
enum { FIELD_SYSTEM = 1, FIELD_DAY, FIELD_MONTH, FIELD_YEAR, FIELD_SHORT_NAME, FIELD_MONTH_NAME };
enum {
  HAS_SYSTEM = 1 << 0,
  HAS_HISTORY = 1 << 1,
  HAS_PICTURE = 1 << 2,
  HAS_CLIP = 1 << 3,
  HAS_SEVERAL = 1 << 4,
  HAS_NO_TEXT = 1 << 5,
  HAS_OUT_OF_TURN = 1 << 6,
  HAS_NO_QUESTION = 1 << 7,
  HAS_REASONING = 1 << 8,
  HAS_BLANK_SYSTEM = 1 << 9,
  HAS_BLANK = 1 << 10,
};

static const char *const ROLE_NAMES[ROLES] = {"system", "user", "assistant"};

typedef struct {
  const ChatForms *table;
  const char *strings;
  const Message *messages;
  size_t count;
  Joint joint;  // the last that was written
  time_t now;
  PromptText *text;
} Writer;

static bool read_forms(ChatForms *table, const Description *d, int thinking) {
  char name[24];
  snprintf(name, sizeof name, "chat.%d.forms", thinking);
  READ_SECTION(d->sections, name, table->forms);
  snprintf(name, sizeof name, "chat.%d.refusals", thinking);
  READ_SECTION(d->sections, name, table->refusals);
  snprintf(name, sizeof name, "chat.%d.reasoning", thinking);
  table->reasoning = find_record(d->sections, name, sizeof *table->reasoning);
  return table->reasoning;
}

static bool has_its_strings(const ChatForms *table, size_t size) {
  bool has_all = table->reasoning->end < size;
  for (size_t i = 0; i < table->forms.count; i++) has_all &= table->forms.items[i].markup < size;
  for (size_t i = 0; i < table->refusals.count; i++)
    has_all &= table->refusals.items[i].phrase < size && table->refusals.items[i].reason < size;
  return has_all;
}

aotpack_status load_chat(Chat *chat, const Description *d, aotpack_error *error) {
  ChatForms *usual = &chat->by_thinking[AOTPACK_THINKING_DEFAULT];
  if (!read_forms(usual, d, AOTPACK_THINKING_DEFAULT)) {
    chat->refusal =
        "this folder is from an aotpack whose library took no messages. Build the package again, "
        "and unpack it.";
    return AOTPACK_OK;
  }
  READ_SECTION(d->sections, "chat.strings", chat->strings);
  size_t size = chat->strings.count;
  for (int thinking = 0; thinking <= AOTPACK_THINKING_OFF; thinking++) {
    ChatForms *table = &chat->by_thinking[thinking];
    if (!read_forms(table, d, thinking)) *table = *usual;
    if (!has_its_strings(table, size) || chat->strings.items[size - 1])
      return malformed(d, "a chat's form is out of range", error);
  }
  for (size_t i = 0; i < usual->refusals.count; i++) {
    const RefusalRecord *refusal = &usual->refusals.items[i];
    if (!refusal->traits && !chat->strings.items[refusal->phrase])
      chat->refusal = chat->strings.items + refusal->reason;
  }
  return AOTPACK_OK;
}

static Role role_of(const Message *message) { return index_of(message->role, ROLE_NAMES, ROLES); }

static aotpack_status check_message(const Message *message, size_t index, aotpack_error *error) {
  Role role = role_of(message);
  if (role == ROLES)
    return fail(error, AOTPACK_INVALID_ARGUMENT,
                "messages[%zu].role must be system, user or assistant", index);
  if (!is_utf8(whole(message->text)))
    return fail(error, AOTPACK_INVALID_ARGUMENT, "messages[%zu].text is not valid UTF-8", index);
  if (role == SYSTEM && index)
    return fail(error, AOTPACK_UNSUPPORTED,
                "messages[%zu] is a system message, and only the first may be", index);
  if (role != USER && message->image_count)
    return fail(error, AOTPACK_UNSUPPORTED, "messages[%zu] has images, and only a user's may",
                index);
  return AOTPACK_OK;
}

static Substring without_reasoning(const Writer *w, Substring text) {
  Substring answer = after_last(text, w->strings + w->table->reasoning->end);
  if (answer.start == text.start) return text;
  return stripped(answer, w->table->reasoning->strip_after, STRIP_NOTHING);
}

static bool is_blank(Substring text) {
  return stripped(text, STRIP_WHITESPACE, STRIP_NOTHING).start == text.end;
}

static uint32_t traits_of_turn(const Writer *w, const Message *turn, size_t index) {
  Role role = role_of(turn);
  Substring text = whole(turn->text);
  if (role == ASSISTANT) text = without_reasoning(w, text);
  uint32_t traits = 0;
  if (index) traits |= HAS_HISTORY;
  if (role != (index % 2 ? ASSISTANT : USER)) traits |= HAS_OUT_OF_TURN;
  if (text.start != turn->text) traits |= HAS_REASONING;
  if (turn->image_count > 1) traits |= HAS_SEVERAL;
  if (is_blank(text)) traits |= turn->image_count && !*turn->text ? HAS_NO_TEXT : HAS_BLANK;
  for (size_t i = 0; i < turn->image_count; i++)
    traits |= turn->images[i].frames ? HAS_CLIP : HAS_PICTURE;
  return traits;
}

static uint32_t traits_of(const Writer *w) {
  size_t first = w->joint.has_system;
  uint32_t traits = role_of(&w->messages[w->count - 1]) == USER ? 0 : HAS_NO_QUESTION;
  if (first) traits |= HAS_SYSTEM | (is_blank(whole(w->messages->text)) ? HAS_BLANK_SYSTEM : 0);
  if (first == w->count) traits |= HAS_OUT_OF_TURN;
  for (size_t i = first; i < w->count; i++) traits |= traits_of_turn(w, &w->messages[i], i - first);
  return traits;
}

static bool holds_phrase(const Writer *w, uint32_t role, const char *phrase) {
  for (size_t i = 0; i < w->count; i++)
    if (role_of(&w->messages[i]) == role && strstr(w->messages[i].text, phrase)) return true;
  return false;
}

static aotpack_status check_refusals(const Writer *w, aotpack_error *error) {
  uint32_t traits = traits_of(w);
  for (size_t i = 0; i < w->table->refusals.count; i++) {
    const RefusalRecord *refusal = &w->table->refusals.items[i];
    const char *phrase = w->strings + refusal->phrase;
    if (!(refusal->traits & ~traits) && (!*phrase || holds_phrase(w, refusal->role, phrase)))
      return fail(error, AOTPACK_UNSUPPORTED, "%s", w->strings + refusal->reason);
  }
  return AOTPACK_OK;
}

// Not by strftime, whose names follow the app's locale.
static aotpack_status write_date(Writer *w, char field, aotpack_error *error) {
  static const char MONTHS[][10] = {"January",   "February", "March",    "April",
                                    "May",       "June",     "July",     "August",
                                    "September", "October",  "November", "December"};
  struct tm today;
#ifdef _WIN32
  bool is_known = !localtime_s(&today, &w->now);
#else
  bool is_known = localtime_r(&w->now, &today);
#endif
  if (!is_known) return fail(error, AOTPACK_FAILED, "the chat needs the date, which is unknown");
  int number = field == FIELD_DAY     ? today.tm_mday
               : field == FIELD_MONTH ? today.tm_mon + 1
                                      : today.tm_year + 1900;
  char digits[16];
  snprintf(digits, sizeof digits, "%02d", number);
  const char *text = field < FIELD_SHORT_NAME ? digits : MONTHS[today.tm_mon];
  append_markup(w->text, text, field == FIELD_SHORT_NAME ? 3 : strlen(text));
  return AOTPACK_OK;
}

static Substring trimmed(const char *text, Trim trim) {
  return stripped(whole(text), trim.left, trim.right);
}

static void write_literal(Writer *w, Substring text) {
  append_literal(w->text, text.start, text.end - text.start);
}

static aotpack_status write_markup(Writer *w, const FormRecord *form, aotpack_error *error) {
  for (const char *at = w->strings + form->markup; *at; at++) {
    if (*at == FIELD_SYSTEM)
      write_literal(w, trimmed(w->messages->text, form->system_trim));
    else if (*at >= FIELD_DAY && *at <= FIELD_MONTH_NAME)
      TRY(write_date(w, *at, error));
    else
      append_markup(w->text, at, 1);
  }
  return AOTPACK_OK;
}

static aotpack_status write_part(Writer *w, int place, int part, const char *text,
                                 aotpack_error *error) {
  w->joint = (Joint){w->joint.has_system, place, w->joint.part, part};
  for (size_t i = 0; i < w->table->forms.count; i++) {
    const FormRecord *form = &w->table->forms.items[i];
    if (memcmp(&form->joint, &w->joint, sizeof w->joint)) continue;
    TRY(write_markup(w, form, error));
    Substring kept = trimmed(text, form->trim);
    write_literal(w, part == PART_ASSISTANT ? without_reasoning(w, kept) : kept);
    return AOTPACK_OK;
  }
  return fail(error, AOTPACK_UNSUPPORTED,
              "this model's chat template has no fixed form for messages in this order, so write "
              "the prompt as text");
}

static aotpack_status write_turn(Writer *w, const Message *turn, int place, aotpack_error *error) {
  for (size_t i = 0; i < turn->image_count; i++, place = WITHIN_TURN)
    TRY(write_part(w, place, turn->images[i].frames ? PART_CLIP : PART_PICTURE, "", error));
  if (turn->image_count && !*turn->text) return AOTPACK_OK;
  return write_part(w, place, role_of(turn) == USER ? PART_USER : PART_ASSISTANT, turn->text,
                    error);
}

aotpack_status render_chat(const Chat *chat, const Message *messages, size_t count,
                           aotpack_thinking thinking, PromptText *text, aotpack_error *error) {
  if (chat->refusal) return fail(error, AOTPACK_UNSUPPORTED, "%s", chat->refusal);
  if ((unsigned)thinking > AOTPACK_THINKING_OFF)
    return fail(error, AOTPACK_INVALID_ARGUMENT, "thinking is %d, which is no aotpack_thinking",
                (int)thinking);
  for (size_t i = 0; i < count; i++) TRY(check_message(&messages[i], i, error));
  Writer w = {.table = &chat->by_thinking[thinking],
              .strings = chat->strings.items,
              .messages = messages,
              .count = count,
              .joint = {.has_system = role_of(messages) == SYSTEM, .part = PART_EDGE},
              .now = time(NULL),
              .text = text};
  TRY(check_refusals(&w, error));
  for (size_t i = w.joint.has_system; i < count; i++)
    TRY(write_turn(&w, &messages[i], i + 1 < count ? NEW_TURN : LAST_TURN, error));
  return write_part(&w, LAST_TURN, PART_EDGE, "", error);
}
