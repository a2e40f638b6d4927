// How a model takes pictures and clips, from the tables of build/tables/vision.py.
#pragma once

#include "description.h"

enum { MAX_RESIZED_PIXELS = 4096 * 4096, MAX_TOWER_TENSORS = 32, MAX_FRAMES_AT_ONCE = 8 };

// The rules by which layout.c chooses a size. A cell is the square of pixels that makes a token.
typedef enum {
  FIT_AREA,       // the nearest whole cells, with the area in a range
  FIT_CLIP_AREA,  // the same, with one range for all frames together
  FIT_TILES,      // a longest edge, then square tiles and one that shows the whole
  FIT_SQUARE,
  FILL_BUDGET,  // as many whole cells as one of the model's budgets of tokens
  FIT_EDGE,     // whole cells within a longest edge
  SIZINGS,
} Sizing;

typedef struct {
  uint32_t sizing, filter;
  int32_t token_id;                           // of each position that takes a row of features
  uint32_t min_pixels, max_pixels;            // of a picture or a frame; 0 for no bound
  uint32_t min_clip_pixels, max_clip_pixels;  // of all frames together
  uint32_t longest_edge, tile_size;
  uint32_t splits, most_tiles_across;
  uint32_t is_one_run;     // a clip's pieces share their rows and columns, and differ in time
  float ticks_per_second;  // of that time; 0 for one tick a piece
  float levels[3][256];    // the tower's input for each byte of each channel
} MediaRecord;

// The text that stands for a picture or a clip is put together from these.
typedef enum {
  PLACEHOLDER,  // what that text replaces
  FEATURE_TOKEN,
  ROW_BREAK,  // between two rows of a piece's tokens; if there is one, a mark ends the last too
  OPENING,
  EACH_TILE,
  AFTER_TILE_ROW,
  AFTER_TILES,
  EACH_WHOLE,  // the whole picture, or the frames that the tower takes at once
  CLOSING,
  MEDIA_FORMS,
} MediaForm;

// Bytes that stand for a value in a form.
enum {
  FIELD_TOKENS = 1,
  FIELD_ROW,
  FIELD_COLUMN,
  FIELD_SECONDS,          // 12.5
  FIELD_MINUTES_SECONDS,  // 00:12
  FIELD_DURATION,         // 0:01:30
  FIELD_COUNT_IN_WORDS,
};

typedef struct {
  const MediaRecord *record;  // NULL if the model has no such input
  const char *forms[MEDIA_FORMS];
} MediaKind;

typedef struct {
  uint32_t program, patch_size, merge_size;
  uint32_t frames;         // in one patch
  uint32_t channels_last;  // else a patch is [channel, frame, y, x]
  uint32_t window_tokens;  // the side of a window of attention, or 0
  uint32_t position_grid;  // the side of the table of positions that is interpolated, or 0
  uint32_t attends_both_ways;
} TowerRecord;

// The tower's inputs that tower_inputs.c can make. Most have a row for each patch.
typedef enum {
  PATCHES,
  PATCH_IDS,
  ROW_AND_COLUMN,
  COLUMN_AND_ROW,
  PATCH_ROW,
  PATCH_COLUMN,
  TAP_IDS,
  TAP_SHARES,
  PIECE_BOUNDS,
  WINDOW_BOUNDS,
  TOKEN_ORDER,
  TOWER_INPUT_KINDS,
} TowerInput;

typedef struct {
  const char *refusal, *clip_refusal;  // why the model takes none, or NULL
  const TowerRecord *tower;
  size_t cell, feature_width;
  MediaKind picture, clip;
  ARRAY(uint32_t) inputs, output_widths;
  ARRAY(int32_t) patch_ids;       // by a patch's place in its tile
  ARRAY(uint32_t) token_budgets;  // rising
  ARRAY(char) number_words;       // from "one" on, each with its NUL
} Vision;

aotpack_status load_vision(Vision *vision, const Description *description, aotpack_error *error);

// The string after `index` NULs, or NULL if there are not so many.
const char *nth_string(const char *strings, size_t size, size_t index);
