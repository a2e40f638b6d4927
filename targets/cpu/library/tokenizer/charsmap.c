#include "tokenizer/charsmap.h"

#include "base/utf8.h"

enum { LONGEST_CLUSTER = 5 };  // in bytes; a longer one is mapped a character at a time
enum { LABEL = 0xff, HAS_VALUE = 1 << 8, IS_FAR = 1 << 9, OFFSET_SHIFT = 10 };

static const uint32_t IS_VALUE = 1u << 31;
static const size_t NOT_FOUND = SIZE_MAX;

static uint32_t unit_at(const Charsmap *map, size_t at) {
  return at < map->trie.count ? map->trie.items[at] : IS_VALUE;
}

static size_t offset_of(uint32_t unit) { return unit >> OFFSET_SHIFT << (unit & IS_FAR ? 8 : 0); }

// The shortest key that the bytes start with decides for them all.
static size_t find_replacement(const Charsmap *map, const uint8_t *bytes, size_t size) {
  size_t at = offset_of(unit_at(map, 0));
  for (size_t i = 0; i < size && bytes[i]; i++) {
    uint32_t unit = unit_at(map, at ^= bytes[i]);
    if ((unit & (IS_VALUE | LABEL)) != bytes[i]) break;
    at ^= offset_of(unit);
    if (unit & HAS_VALUE) return unit_at(map, at) & ~IS_VALUE;
  }
  return NOT_FOUND;
}

static bool replace_cluster(const Charsmap *map, Text cluster, CodePoints *mapped) {
  uint8_t bytes[LONGEST_CLUSTER + UTF8_LONGEST];
  size_t size = 0;
  uint32_t literal = 0;
  for (size_t i = 0; i < cluster.count; i++) {
    size += utf8_encode(cluster.items[i] & CODE_POINT, bytes + size);
    if (size > LONGEST_CLUSTER) return false;
    literal |= cluster.items[i] & LITERAL;
  }
  size_t at = find_replacement(map, bytes, size), end = map->replacements.count;
  if (at == NOT_FOUND) return false;
  for (size_t used; at < end; at += used) {
    int32_t character = utf8_decode(map->replacements.items + at, end - at, &used);
    if (character <= 0) break;
    APPEND(mapped, character | literal);
  }
  return true;
}

static void map_cluster(const Charsmap *map, Text cluster, CodePoints *mapped) {
  if (cluster.count > 1 && replace_cluster(map, cluster, mapped)) return;
  for (size_t i = 0; i < cluster.count; i++)
    if (!replace_cluster(map, slice(cluster, i, i + 1), mapped)) APPEND(mapped, cluster.items[i]);
}

void apply_charsmap(const Charsmap *map, Classes classes, Text text, CodePoints *mapped) {
  size_t start = 0;
  uint32_t entry = 0;
  for (size_t at = 0; at < text.count; at++) {
    size_t next = entry / 2 + class_of(classes, text.items[at]);
    entry = next < map->transitions.count ? map->transitions.items[next] : 0;
    if (entry % 2) continue;
    map_cluster(map, slice(text, start, at), mapped);
    start = at;
  }
  map_cluster(map, slice(text, start, text.count), mapped);
}
