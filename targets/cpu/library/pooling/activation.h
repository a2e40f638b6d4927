// What is applied last to an embedding, or to a classifier's logits.
#pragma once

#include <stddef.h>

typedef enum { IDENTITY, NORMALIZE, SIGMOID, SOFTMAX, ACTIVATIONS } Activation;

// In place, on finite values.
void activate(Activation activation, float *values, size_t count);
