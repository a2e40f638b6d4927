// What the entry points of abi.h share.
#pragma once

#include "abi.h"
#include "pool.h"

struct aot_session {
  Pool *pool;
  const uint8_t *weights;
};
