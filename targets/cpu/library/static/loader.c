#include "loader.h"

#include "code.h"
#include "exports.h"
#include "variants.h"

#define DECLARE(variant, needs) extern const Export aotpack_##variant##_EXPORTS[];
#define RECORD(variant, needs) {.name = #variant, .features = needs},
#define TABLE(variant, needs) aotpack_##variant##_EXPORTS,

FOR_EACH_VARIANT(DECLARE)
static const VariantRecord RECORDS[] = {FOR_EACH_VARIANT(RECORD)};
static const Export *const TABLES[] = {FOR_EACH_VARIANT(TABLE)};

void list_variants(Description *d) {
  d->variants.items = RECORDS;
  d->variants.count = sizeof RECORDS / sizeof *RECORDS;
}

aotpack_status open_code(const Description *d, const VariantRecord *variant, Code **code,
                         aotpack_error *error) {
  (void)error;
  *code = (Code *)TABLES[variant - d->variants.items];
  return AOTPACK_OK;
}

void *find_function(Code *code, const char *name) {
  const Export *entry = (const Export *)code;
  while (entry->name && strcmp(entry->name, name)) entry++;
  return entry->function;
}

void close_code(Code *code) { (void)code; }
