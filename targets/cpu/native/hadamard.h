// The rotation that builder/quantization/rotation.py applies to weights, for activations.
#pragma once

#include <stddef.h>

// No column mixes with one outside its own span of this many.
enum { SPAN = 4096 };

// `x` is the span of a row that starts at column `first`, and has `count` columns. `factors` are
// optional. They scale the columns of the whole row, as it is when not rotated.
void rotate_span(float *out, const float *x, const float *factors, size_t first, size_t count);
void unrotate_span(float *x, const float *factors, size_t first, size_t count);
