#include "pooling/activation.h"

#include <math.h>

static const double LEAST_NORM = 1e-12;

static void normalize(float *values, size_t count) {
  double squares = 0;
  for (size_t i = 0; i < count; i++) squares += (double)values[i] * values[i];
  double norm = fmax(sqrt(squares), LEAST_NORM);
  for (size_t i = 0; i < count; i++) values[i] /= norm;
}

static void softmax(float *values, size_t count) {
  double highest = -INFINITY, sum = 0;
  for (size_t i = 0; i < count; i++) highest = fmax(highest, values[i]);
  for (size_t i = 0; i < count; i++) sum += values[i] = exp(values[i] - highest);
  for (size_t i = 0; i < count; i++) values[i] /= sum;
}

void activate(Activation activation, float *values, size_t count) {
  if (activation == NORMALIZE) normalize(values, count);
  if (activation == SOFTMAX) softmax(values, count);
  if (activation == SIGMOID)
    for (size_t i = 0; i < count; i++) values[i] = 1 / (1 + exp(-values[i]));
}
