#pragma once

#include <stddef.h>
#include <stdint.h>

// XXH64, with a seed of 0.
uint64_t checksum(const uint8_t *data, size_t size);
