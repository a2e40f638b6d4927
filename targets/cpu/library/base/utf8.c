#include "base/utf8.h"

int32_t utf8_decode(const uint8_t *bytes, size_t size, size_t *used) {
  uint8_t lead = bytes[0];
  *used = 1;
  if (lead < 0x80) return lead;
  if (lead < 0xc2 || lead > 0xf4) return UTF8_INVALID;
  size_t length = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates, and all above U+10FFFF.
  uint8_t low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
  uint8_t high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
  int32_t code_point = lead & 0x7f >> length;
  for (; *used < length; ++*used, low = 0x80, high = 0xbf) {
    if (*used == size) return UTF8_INCOMPLETE;
    if (bytes[*used] < low || bytes[*used] > high) return UTF8_INVALID;
    code_point = code_point << 6 | (bytes[*used] & 0x3f);
  }
  return code_point;
}

size_t utf8_encode(uint32_t code_point, uint8_t bytes[UTF8_LONGEST]) {
  static const uint8_t LEADS[] = {0, 0xc0, 0xe0, 0xf0};
  size_t following = (code_point >= 0x80) + (code_point >= 0x800) + (code_point >= 0x10000);
  for (size_t i = following; i; i--, code_point >>= 6) bytes[i] = 0x80 | (code_point & 0x3f);
  bytes[0] = LEADS[following] | code_point;
  return following + 1;
}

void utf8_append(Bytes *bytes, uint32_t code_point) {
  if (MAKE_ROOM(bytes, bytes->count + UTF8_LONGEST))
    bytes->count += utf8_encode(code_point, bytes->items + bytes->count);
}
