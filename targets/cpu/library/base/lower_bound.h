#pragma once

// The first `index` below `count` for which `is_before` is false, where all true ones come first.
#define LOWER_BOUND(index, count, is_before)    \
  ({                                            \
    size_t low_ = 0, high_ = (count);           \
    while (low_ < high_) {                      \
      size_t index = low_ + (high_ - low_) / 2; \
      if (is_before)                            \
        low_ = index + 1;                       \
      else                                      \
        high_ = index;                          \
    }                                           \
    low_;                                       \
  })
