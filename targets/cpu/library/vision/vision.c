#include "vision/vision.h"

#include "vision/raster.h"

// Far above any model's, and low enough that no product of sizes overflows.
enum { MAX_PATCH_SIZE = 128, MAX_MERGE_SIZE = 16, MAX_EDGE = 8192, MAX_TICKS_PER_SECOND = 1000 };

static const char TOO_NEW[] = "it prepares them in a way that this library lacks";

const char *nth_string(const char *strings, size_t size, size_t index) {
  for (const char *end; (end = memchr(strings, 0, size));
       size -= end + 1 - strings, strings = end + 1)
    if (!index--) return strings;
  return NULL;
}

static bool is_within(uint32_t value, size_t low, size_t high) {
  return value >= low && value <= high;
}

static bool has_valid_sizes(const Vision *v, const MediaRecord *record) {
  bool has_tiles = record->sizing == FIT_TILES || record->sizing == FIT_SQUARE;
  bool has_edge = record->sizing == FIT_TILES || record->sizing == FIT_EDGE;
  return is_within(record->tile_size, has_tiles ? v->cell : 0, MAX_EDGE) &&
         is_within(record->longest_edge, has_edge, MAX_EDGE) &&
         (size_t)record->most_tiles_across * record->tile_size <= 8 * MAX_EDGE &&
         (record->sizing != FILL_BUDGET || v->token_budgets.count) &&
         record->ticks_per_second >= 0 && record->ticks_per_second <= MAX_TICKS_PER_SECOND;
}

static aotpack_status read_kind(const Vision *v, const Description *d, const char *name,
                                const char *forms_name, MediaKind *kind, aotpack_error *error) {
  if (!(kind->record = find_record(d->sections, name, sizeof *kind->record))) return AOTPACK_OK;
  ARRAY(char) forms;
  READ_SECTION(d->sections, forms_name, forms);
  for (size_t i = 0; i < MEDIA_FORMS; i++) kind->forms[i] = nth_string(forms.items, forms.count, i);
  if (!kind->forms[MEDIA_FORMS - 1] || !*kind->forms[PLACEHOLDER])
    return malformed(d, "the text for its pictures is not whole", error);
  if (!has_valid_sizes(v, kind->record))
    return malformed(d, "its pictures' sizes are out of range", error);
  return AOTPACK_OK;
}

static bool has_valid_tower(const Vision *v) {
  const TowerRecord *tower = v->tower;
  size_t width = 0;
  for (size_t i = 0; i < v->output_widths.count; i++) width += v->output_widths.items[i];
  return is_within(tower->patch_size, 1, MAX_PATCH_SIZE) &&
         is_within(tower->merge_size, 1, MAX_MERGE_SIZE) &&
         is_within(tower->frames, 1, MAX_FRAMES_AT_ONCE) && tower->position_grid <= MAX_EDGE &&
         v->inputs.count + v->output_widths.count <= MAX_TOWER_TENSORS && width &&
         width == v->feature_width;
}

static bool is_known(const Vision *v, const MediaRecord *record) {
  for (size_t i = 0; i < v->inputs.count; i++)
    if (v->inputs.items[i] >= TOWER_INPUT_KINDS) return false;
  return record->sizing < SIZINGS && is_within(record->filter, LANCZOS, BICUBIC);
}

static const char *refusal_of(const Vision *v, const Description *d, const MediaKind *kind) {
  if (d->pools) return "it pools, and the C library pools only text";
  if (!d->body.widths[IMAGE_FEATURES]) return "it has no vision tower";
  if (!v->tower) return "an earlier aotpack built or unpacked it; build it again";
  if (!kind->record) return "its family has none";
  return is_known(v, kind->record) ? NULL : TOO_NEW;
}

static aotpack_status read_tables(Vision *v, const Description *d, aotpack_error *error) {
  READ_SECTION(d->sections, "tower.inputs", v->inputs);
  READ_SECTION(d->sections, "tower.outputs", v->output_widths);
  READ_SECTION(d->sections, "tower.patch_ids", v->patch_ids);
  READ_SECTION(d->sections, "token_budgets", v->token_budgets);
  READ_SECTION(d->sections, "number_words", v->number_words);
  v->feature_width = d->body.widths[IMAGE_FEATURES];
  if (!has_valid_tower(v)) return malformed(d, "its tower's sizes are out of range", error);
  v->cell = v->tower->patch_size * v->tower->merge_size;
  TRY(read_kind(v, d, "picture", "picture.forms", &v->picture, error));
  return read_kind(v, d, "clip", "clip.forms", &v->clip, error);
}

aotpack_status load_vision(Vision *v, const Description *d, aotpack_error *error) {
  v->tower = find_record(d->sections, "tower", sizeof *v->tower);
  if (v->tower) TRY(read_tables(v, d, error));
  v->refusal = refusal_of(v, d, &v->picture);
  v->clip_refusal = refusal_of(v, d, &v->clip);
  return AOTPACK_OK;
}
