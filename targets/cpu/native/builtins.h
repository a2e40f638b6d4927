// The vector builtins that an app's own clang may be too old for, back to version 14. Each gives
// the same bits, a lane at a time, and the optimizer joins the lanes again.
#pragma once

#define FOR_LANES_OF(x) UNROLLED for (size_t lane_ = 0; lane_ < sizeof(x) / sizeof(x)[0]; lane_++)

#if !__has_builtin(__builtin_elementwise_fma)
#define __builtin_elementwise_fma(a, b, c)                                        \
  ({                                                                              \
    __auto_type a_ = (a);                                                         \
    typeof(a_) b_ = (b), c_ = (c);                                                \
    FOR_LANES_OF(a_) a_[lane_] = __builtin_fmaf(a_[lane_], b_[lane_], c_[lane_]); \
    a_;                                                                           \
  })
#endif

#if !__has_builtin(__builtin_elementwise_sqrt)
#define __builtin_elementwise_sqrt(x)                        \
  ({                                                         \
    __auto_type x_ = (x);                                    \
    FOR_LANES_OF(x_) x_[lane_] = __builtin_sqrtf(x_[lane_]); \
    x_;                                                      \
  })
#endif

#if !__has_builtin(__builtin_reduce_add)
#define __builtin_reduce_add(x)         \
  ({                                    \
    Ints x_ = (x);                      \
    uint32_t sum_ = 0;                  \
    FOR_LANES_OF(x_) sum_ += x_[lane_]; \
    (int32_t)sum_;                      \
  })
#endif
