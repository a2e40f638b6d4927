#include "base/checksum.h"

#include <string.h>

static const uint64_t P1 = 0x9e3779b185ebca87, P2 = 0xc2b2ae3d27d4eb4f, P3 = 0x165667b19e3779f9,
                      P4 = 0x85ebca77c2b2ae63, P5 = 0x27d4eb2f165667c5;

static uint64_t rotate(uint64_t x, int bits) { return x << bits | x >> (64 - bits); }

static uint64_t load(const uint8_t *data, size_t bytes) {
  uint64_t value = 0;
  memcpy(&value, data, bytes);
  return value;
}

static uint64_t absorb(uint64_t lane, uint64_t input) { return rotate(lane + input * P2, 31) * P1; }

uint64_t checksum(const uint8_t *data, size_t size) {
  uint64_t hash = P5;
  size_t at = 0;
  if (size >= 32) {
    uint64_t lanes[4] = {P1 + P2, P2, 0, -P1};
    for (; size - at >= 32; at += 32)
      for (int i = 0; i < 4; i++) lanes[i] = absorb(lanes[i], load(data + at + 8 * i, 8));
    hash = rotate(lanes[0], 1) + rotate(lanes[1], 7) + rotate(lanes[2], 12) + rotate(lanes[3], 18);
    for (int i = 0; i < 4; i++) hash = (hash ^ absorb(0, lanes[i])) * P1 + P4;
  }
  hash += size;
  for (; size - at >= 8; at += 8) hash = rotate(hash ^ absorb(0, load(data + at, 8)), 27) * P1 + P4;
  for (; size - at >= 4; at += 4) hash = rotate(hash ^ load(data + at, 4) * P1, 23) * P2 + P3;
  for (; at < size; at++) hash = rotate(hash ^ data[at] * P5, 11) * P1;
  hash = (hash ^ hash >> 33) * P2;
  hash = (hash ^ hash >> 29) * P3;
  return hash ^ hash >> 32;
}
