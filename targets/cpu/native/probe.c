// A small fixed computation that uses every instruction in which variants differ. A host runs it
// in two variants, since the build may have had no CPU that could run the faster one.
#include "formats/format.h"
#include "os.h"
#include "page.h"
#include "session.h"

// Whole tiles, then too few rows for a matrix unit; and inputs that end within a group.
enum { ROWS = 35, INPUTS = 80, PADDED_INPUTS = 2 * GROUP, BLOCKS = (ROWS + BLOCK - 1) / BLOCK };
_Static_assert(2 * ROWS * PANEL == AOT_PROBE_RESULTS, "a layer's results, and then attention's");

// The results are of about size 1. Variants round differently, which moves one by about 0.01.
static const float TOLERANCE = 0.1f;

// From -1 to 1.
static float next_random(uint32_t *state) {
  *state = *state * 1664525 + 1013904223;
  return (int32_t)*state * 0x1p-31f;
}

static void run_layer(Pool *pool, InputSpan *scratch, View out) {
  uint32_t state = 1;
  struct {
    Floats scales[PANEL_VECTORS];
    uint8_t levels[PADDED_INPUTS * PANEL];
  } panel;
  for (int v = 0; v < PANEL_VECTORS; v++) panel.scales[v] = 1.0f / 150;
  for (size_t i = 0; i < sizeof panel.levels; i++) panel.levels[i] = 128 + 50 * next_random(&state);
  float x[ROWS * INPUTS];
  for (size_t i = 0; i < ROWS * INPUTS; i++) x[i] = next_random(&state);
  const Matrix weight = {&FORMAT_INT8, (const uint8_t *)&panel, PANEL, INPUTS, .rotated = true};
  linear(pool, &(Linear){ROWS, out, {x, INPUTS}, .weight = weight, .scratch = scratch});
}

static void run_attention(Pool *pool, View x, View out) {
  const Attention op = {ROWS, 1, 1, PANEL, out, x, x, x, .scale = 0.05f};
  _Alignas(CACHE_LINE) uint8_t pages[BLOCKS][2 * BLOCK * PANEL * sizeof(float)] = {};
  attention(pool, &op, &(Sequence){.rows = ROWS, .pages = {*pages, sizeof *pages}}, 1);
}

int aot_probe(float *results) {
  if (!host_has_our_features()) return 0;
  Pool *pool = pool_start(1);
  InputSpan *scratch = allocate_aligned(CACHE_LINE, BLOCKS * BLOCK * sizeof *scratch);
  const bool has_memory = pool && scratch;
  if (has_memory) {
    run_layer(pool, scratch, (View){results, PANEL});
    run_attention(pool, (View){results, PANEL}, (View){results + ROWS * PANEL, PANEL});
  }
  if (pool) pool_stop(pool);
  free_aligned(scratch);
  return has_memory;
}

int aot_agrees_with(int (*other_probe)(float *results)) {
  if (!host_has_our_features()) return 1;  // aot_open refuses it, and gives the true reason
  float ours[AOT_PROBE_RESULTS], theirs[AOT_PROBE_RESULTS];
  if (!aot_probe(ours) || !other_probe(theirs)) return 0;
  for (size_t i = 0; i < AOT_PROBE_RESULTS; i++)
    if (!(__builtin_fabsf(ours[i] - theirs[i]) <= TOLERANCE)) return 0;
  return 1;
}
