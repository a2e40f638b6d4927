#include "vision/media_text.h"

#include <math.h>
#include <stdio.h>

typedef struct {
  const Vision *vision;
  const Medium *medium;
  size_t piece;
  PromptText *text;
} Writer;

static void write_string(Writer *w, const char *string) {
  append_markup(w->text, string, strlen(string));
}

static void write_tokens(Writer *w) {
  const char *const *forms = w->medium->kind->forms;
  Size grid = w->medium->layout.grid;
  for (size_t i = 0; i < area(grid); i++) {
    if (i && i % grid.width == 0) write_string(w, forms[ROW_BREAK]);
    write_string(w, forms[FEATURE_TOKEN]);
  }
}

// Rounds as "%.1f" does, whose decimal mark would follow the app's locale.
static size_t in_tenths(double x) {
  double tenths = 8 * x + 2 * x, rounding_error = 8 * x - tenths + 2 * x;
  bool looks_like_a_tie = tenths - floor(tenths) == 0.5;
  return looks_like_a_tie && rounding_error ? tenths + copysign(0.5, rounding_error) : rint(tenths);
}

// When that frame of the piece is shown.
static double seconds_at(const Writer *w, size_t frame) {
  const aotpack_image *image = &w->medium->image;
  return image->frames ? frame_of(w->vision, w->medium, w->piece, frame) / image->fps : 0;
}

static const char *count_in_words(const Vision *v, size_t count) {
  const char *words = nth_string(v->number_words.items, v->number_words.count, count - 1);
  return words ? words : "";  // only in a damaged table
}

static void write_field(Writer *w, char field) {
  const aotpack_image *image = &w->medium->image;
  size_t across = w->medium->layout.tiles.width + !w->medium->layout.tiles.width;
  char number[64] = "";
  if (field == FIELD_TOKENS) {
    write_tokens(w);
  } else if (field == FIELD_COUNT_IN_WORDS) {
    write_string(w, count_in_words(w->vision, image->frame_count));
  } else if (field == FIELD_ROW || field == FIELD_COLUMN) {
    size_t place = field == FIELD_ROW ? w->piece / across : w->piece % across;
    snprintf(number, sizeof number, "%zu", place + 1);
  } else if (field == FIELD_SECONDS) {
    size_t tenths = in_tenths((seconds_at(w, 0) + seconds_at(w, w->vision->tower->frames - 1)) / 2);
    snprintf(number, sizeof number, "%zu.%zu", tenths / 10, tenths % 10);
  } else if (field == FIELD_MINUTES_SECONDS) {
    int seconds = seconds_at(w, 0);
    snprintf(number, sizeof number, "%02d:%02d", seconds / 60, seconds % 60);
  } else if (field == FIELD_DURATION) {
    int seconds = image->frames ? image->frame_count / image->fps : 0;
    snprintf(number, sizeof number, "%d:%02d:%02d", seconds / 3600, seconds / 60 % 60,
             seconds % 60);
  }
  write_string(w, number);
}

static void write_form(Writer *w, MediaForm form) {
  for (const char *at = w->medium->kind->forms[form]; *at; at++)
    if (*at >= FIELD_TOKENS && *at <= FIELD_COUNT_IN_WORDS)
      write_field(w, *at);
    else
      append_markup(w->text, at, 1);
}

static void write_medium(Writer *w) {
  Size tiles = w->medium->layout.tiles;
  write_form(w, OPENING);
  for (; w->piece < area(tiles); w->piece++) {
    write_form(w, EACH_TILE);
    if ((w->piece + 1) % tiles.width == 0) write_form(w, AFTER_TILE_ROW);
  }
  if (area(tiles)) write_form(w, AFTER_TILES);
  for (; w->piece < w->medium->piece_count; w->piece++) write_form(w, EACH_WHOLE);
  write_form(w, CLOSING);
}

static bool has_placeholder_at(const MediaKind *kind, const PromptText *text, size_t at) {
  if (!kind->record || text->bytes.items[at] != (uint8_t)*kind->forms[PLACEHOLDER]) return false;
  size_t length = strlen(kind->forms[PLACEHOLDER]);
  return length <= text->bytes.count - at &&
         !memcmp(text->bytes.items + at, kind->forms[PLACEHOLDER], length) &&
         !touches_literal(text, (Span){at, at + length});
}

aotpack_status expand_placeholders(const Vision *v, const Media *media, const PromptText *text,
                                   PromptText *expanded, aotpack_error *error) {
  // Without a clip, a clip's placeholder, such as <video>, is plain text.
  bool has_clips = false;
  for (size_t i = 0; i < media->count; i++) has_clips |= media->items[i].kind == &v->clip;
  size_t next = 0, copied = 0;
  for (size_t at = 0; at < text->bytes.count; at++) {
    const MediaKind *kind = has_clips && has_placeholder_at(&v->clip, text, at) ? &v->clip
                            : has_placeholder_at(&v->picture, text, at)         ? &v->picture
                                                                                : NULL;
    if (!kind) continue;
    if (next == media->count || media->items[next].kind != kind)
      return fail(error, AOTPACK_INVALID_ARGUMENT,
                  "the prompt holds the placeholder %s, and image %zu is %s",
                  kind->forms[PLACEHOLDER], next,
                  next == media->count ? "missing" : "of the other kind");
    append_part(expanded, text, (Span){copied, at});
    write_medium(&(Writer){v, &media->items[next++], 0, expanded});
    copied = at + strlen(kind->forms[PLACEHOLDER]);
    at = copied - 1;
  }
  if (next < media->count)
    return fail(error, AOTPACK_INVALID_ARGUMENT, "the prompt has no %s for image %zu",
                media->items[next].kind->forms[PLACEHOLDER], next);
  append_part(expanded, text, (Span){copied, text->bytes.count});
  return ran_out_of_memory(expanded) ? out_of_memory(error) : AOTPACK_OK;
}
