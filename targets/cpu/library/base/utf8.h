#pragma once

#include "base/list.h"

enum { UTF8_INVALID = -1, UTF8_INCOMPLETE = -2 };
enum { UTF8_LONGEST = 4 };

// The first code point of `size` bytes, which is at least 1, or one of the two values above.
// `used` counts its bytes, or those that were right so far and at least 1.
int32_t utf8_decode(const uint8_t *bytes, size_t size, size_t *used);

// Returns how many bytes it wrote.
size_t utf8_encode(uint32_t code_point, uint8_t bytes[UTF8_LONGEST]);

void utf8_append(Bytes *bytes, uint32_t code_point);
