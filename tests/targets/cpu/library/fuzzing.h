// What the fuzzers share. Each is run as `PROGRAM MODE DIR ROUNDS`, and prints how often each
// status came back.
//
//   description, tokenizer   that file in DIR is damaged anew before each round
//   memory                   the first allocation fails, in the next round the second, and so on
//   any other                is the fuzzer's own
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "aotpack.h"

// The fuzzer defines it: one round of using whatever the library accepts.
aotpack_status fuzz_once(const char *mode, const char *folder);

static inline size_t below(size_t limit) { return (size_t)random() % limit; }
