#include "vision.h"

aotpack_status load_vision(Vision *vision, const Description *d, aotpack_error *error) {
  (void)d, (void)error;
  vision->refusal = vision->clip_refusal = "its folder has no tables for them";
  return AOTPACK_OK;
}
