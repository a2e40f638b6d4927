// show_inputs DIR TEXT: for each image of the input, prints a line of JSON with what the model
// would be given, or with the error. The programs are not run, and no keys or values are kept.
//
// An image is a line "WIDTH HEIGHT CHANNELS STRIDE FRAMES FPS MIN_PIXELS MAX_PIXELS" and its bytes.
#include <stdio.h>

#include "base/checksum.h"
#include "model.h"

static const aotpack_model *opened;
static Tokens ids, positions;

aotpack_status __wrap_call_program(Native *, uint32_t, const aot_tensor *tensors, size_t, size_t,
                                   aotpack_error *) {
  for (const aot_tensor *input = tensors; input < tensors + opened->vision.inputs.count; input++)
    printf("\"%016lx\",", checksum(input->data, input->rows * input->columns * 4));
  return AOTPACK_OK;
}

static void keep(Tokens *list, aot_tensor tensor) {
  for (int64_t i = 0; i < tensor.rows * tensor.columns; i++)
    APPEND(list, ((int32_t *)tensor.data)[i]);
}

aotpack_status __wrap_native_run(Native *, const Program *, const aot_tensor *inputs, aot_tensor,
                                 size_t, aotpack_error *) {
  keep(&ids, inputs[TOKEN_IDS]);
  keep(&positions, inputs[POSITIONS]);
  return AOTPACK_OK;
}

static void print_and_free(const char *name, Tokens *list) {
  printf("\"%s\": [", name);
  for (size_t i = 0; i < list->count; i++) printf("%s%d", i ? "," : "", list->items[i]);
  printf("], ");
  free(list->items);
  *list = (Tokens){};
}

static int ignore(const aotpack_token *, void *) { return 0; }

static void show(aotpack_model *model, const char *text, aotpack_image image) {
  aotpack_prompt prompt = {sizeof prompt, true, text, .images = &image, .image_count = 1};
  aotpack_sampling sampling = {sizeof sampling, .max_tokens = 1};
  aotpack_error error = {};
  start_afresh(model, 0);
  printf("{\"tower\": [");
  aotpack_generate(model, &prompt, &sampling, ignore, NULL, &error);
  printf("null], ");
  print_and_free("ids", &ids);
  print_and_free("positions", &positions);
  printf("\"error\": \"%s\"}\n", error.message);
}

int main(int argc, char **argv) {
  aotpack_model *model;
  if (argc != 3 || aotpack_open(argv[1], NULL, &model, NULL)) return 2;
  opened = model;
  aotpack_image image = {.size = sizeof image};
  while (scanf("%u %u %u %zu %zu %lf %u %u%*c", &image.width, &image.height, &image.channels,
               &image.stride, &image.frame_count, &image.fps, &image.min_pixels,
               &image.max_pixels) == 8) {
    // Each is allocated alone, and ends at its last pixel, so that a read past that is caught.
    size_t bytes = (image.height - 1) * image.stride + image.width * image.channels;
    size_t count = image.frame_count + !image.frame_count;
    uint8_t *frames[count];
    for (size_t i = 0; i < count; i++)
      if (fread(frames[i] = malloc(bytes), 1, bytes, stdin) != bytes) return 3;
    image.pixels = image.frame_count ? NULL : frames[0];
    image.frames = image.frame_count ? (const uint8_t *const *)frames : NULL;
    show(model, argv[2], image);
    for (size_t i = 0; i < count; i++) free(frames[i]);
  }
  aotpack_close(model);
}
