// What the entry points of abi.h share.
#pragma once

#include <stdbool.h>

#include "abi.h"
#include "pool.h"

struct aot_session {
  Pool *pool;
  const uint8_t *weights;
};

// Asked before any kernel runs: if the host's list of features is wrong, it would die of SIGILL.
bool host_has_our_features(void);
