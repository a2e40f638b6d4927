// Fuzzes a chat with pictures and clips. The mode "images" gives them wild fields too.
#include <math.h>
#include <stdbool.h>

#include "fuzzing.h"

enum { MOST_IMAGES = 3, MOST_FRAMES = 3 };

#define ONE_OF(...) \
  ((double[]){__VA_ARGS__}[below(sizeof (double[]){__VA_ARGS__} / sizeof(double))])

// It ends at its last pixel, so that a read past that is caught. Only the library's own
// allocations are made to fail, so this is not malloc.
static const uint8_t *random_pixels(const aotpack_image *image) {
  size_t row = image->width * image->channels;
  size_t size = (image->height - 1) * (image->stride ? image->stride : row) + row;
  void *pixels;
  if (posix_memalign(&pixels, 8, size)) exit(3);
  for (size_t i = 0; i < size; i++) ((uint8_t *)pixels)[i] = i * 37 + i / 5;
  return pixels;
}

// None of these claims more pixels than there are.
static void make_wild(aotpack_image *image) {
  switch (below(12)) {
    case 0:
      image->width = ONE_OF(0, 1, 65536, UINT32_MAX);
      break;
    case 1:
      image->height = ONE_OF(0, 1, 65536, UINT32_MAX);
      break;
    case 2:
      image->channels = ONE_OF(0, 1, 2, 5, UINT32_MAX);
      break;
    case 3:
      image->stride = ONE_OF(0, 1, 2, 1e19);
      break;
    case 4:
      image->fps = ONE_OF(0, -1, 1e-300, 1e-4, 240, 1e300, NAN, INFINITY);
      break;
    case 5:
      image->frame_count = ONE_OF(0, 1, 2049, 1e19);
      break;
    case 6:
      image->min_pixels = ONE_OF(1, 5000, 1 << 24, UINT32_MAX);
      image->max_pixels = ONE_OF(0, 1, 9000);
      break;
    case 7:
      image->max_pixels = ONE_OF(1, 700, UINT32_MAX);
  }
}

static int ignore(const aotpack_token *token, void *context) {
  (void)context;
  return token->text[token->text_bytes];
}

static int sometimes(void *is_wild) { return is_wild && !below(20); }

static aotpack_status use_images(aotpack_model *model, bool is_wild) {
  aotpack_image images[MOST_IMAGES];
  const uint8_t *frames[MOST_IMAGES][MOST_FRAMES] = {};
  size_t count = is_wild ? 1 + below(MOST_IMAGES) : 2;
  for (size_t i = 0; i < count; i++) {
    aotpack_image *image = &images[i];
    *image = (aotpack_image){sizeof *image, 37, 20, 4, .fps = 2, .max_pixels = 5000};
    if (is_wild) {
      image->width = ONE_OF(1, 2, 33, 250);
      image->height = ONE_OF(1, 3, 65);
      image->channels = 3 + below(2);
      image->stride = below(2) * (image->width * image->channels + below(9));
    }
    bool is_clip = aotpack_describe(model)->takes_clips && (is_wild ? below(2) : i);
    image->frame_count = is_clip ? MOST_FRAMES : 0;
    for (size_t frame = 0; frame < MOST_FRAMES; frame++) frames[i][frame] = random_pixels(image);
    image->pixels = is_clip ? NULL : frames[i][0];
    image->frames = is_clip ? frames[i] : NULL;
    if (is_wild) make_wild(image);
  }
  aotpack_message message = {sizeof message, "user", "What is <image>?", images, count};
  aotpack_prompt prompt = {sizeof prompt, .messages = &message, .message_count = 1};
  aotpack_sampling sampling = {sizeof sampling, .max_tokens = 1};
  aotpack_error error;
  aotpack_status status = aotpack_generate(model, &prompt, &sampling, ignore, NULL, &error);
  for (size_t i = 0; i < count; i++)
    for (size_t frame = 0; frame < MOST_FRAMES; frame++) free((void *)frames[i][frame]);
  return status;
}

aotpack_status fuzz_once(const char *mode, const char *folder) {
  bool is_wild = !strcmp(mode, "images");
  aotpack_options options = {sizeof options, .threads = 1, .should_cancel = sometimes,
                             .cancel_context = is_wild ? &is_wild : NULL};
  aotpack_model *model;
  aotpack_status status = aotpack_open(folder, &options, &model, NULL);
  if (status != AOTPACK_OK) return status;
  // A second call meets whatever the first has left, even if that failed.
  status = use_images(model, is_wild);
  aotpack_status again = use_images(model, is_wild);
  aotpack_close(model);
  return status ? status : again;
}
