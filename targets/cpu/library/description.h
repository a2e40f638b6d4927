// model.bin, which run/description.py writes from the package's manifest.
#pragma once

#include <limits.h>

#include "mapping.h"
#include "sections.h"

typedef struct {
  char platform[32];
  uint32_t vocab_size, max_model_len;
  uint32_t long_context_after;  // LongRoPE's threshold, or 0
  uint32_t block_size;
  uint64_t block_bytes, state_bytes;
} ModelRecord;

typedef struct {
  char path[96];
  uint64_t size, checksum;
} FileRecord;

typedef struct {
  char name[32];
  char features[256];  // with spaces between
  FileRecord file;
} VariantRecord;

// The inputs that this library can make. docs/package-format.md gives their meanings.
typedef enum {
  TOKEN_IDS,
  POSITIONS,
  TOKEN_TYPES,
  OUTPUT_ROWS,
  QUERY_STARTS,
  CU_SEQLENS,
  CONTEXT_LENGTHS,
  BLOCK_TABLE,
  CACHE,
  STATE_SLOTS,
  STATE,
  IMAGE_FEATURES,
  IMAGE_ROWS,
  LOOKAHEAD,
  POOLED,
  INPUT_KINDS,
} Input;

// A decoder has a BLOCK_TABLE for each of its cache groups.
enum { MAX_CACHE_GROUPS = 32, MAX_INPUTS = INPUT_KINDS + MAX_CACHE_GROUPS };

typedef struct {
  uint32_t number;
  uint32_t output_width;  // 0 if the model has no such program
  size_t input_count, cache_groups;
  Input inputs[MAX_INPUTS];
  uint32_t widths[INPUT_KINDS];  // by kind; 0 if it is unused, or has no fixed width
} Program;

typedef struct {
  char text[MAX_PATH_BYTES + sizeof(FileRecord)];
} Path;

typedef struct {
  char folder[MAX_PATH_BYTES];
  Path path;  // of the file that it came from, for messages
  Sections *sections;
  const ModelRecord *model;
  const FileRecord *weights, *tokenizer;
  ARRAY(VariantRecord) variants;  // fastest first
  ARRAY(int32_t) end_tokens;
  Program body, head;
  bool is_encoder, pools;
} Description;

// Fills in what `sections` say, but for the variants. The caller frees `sections`.
aotpack_status read_description(Description *description, aotpack_error *error);

Path path_of(const Description *description, const char *name);

// Fails with the reason that model.bin is damaged.
aotpack_status malformed(const Description *description, const char *reason, aotpack_error *error);

// Returns `count` if the name is not found.
size_t index_of(const char *name, const char *const *names, size_t count);
