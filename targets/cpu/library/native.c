#include "native.h"

#include <stdio.h>

static aotpack_status load(Native *native, const Description *d, const VariantRecord *variant,
                           aotpack_error *error) {
  if (native->code) close_code(native->code);
  native->code = NULL;
  TRY(open_code(d, variant, &native->code, error));
  Code *code = native->code;
  Path path = path_of(d, variant->file.path);
  __typeof__(aot_describe) *describe = find_function(code, "aot_describe");
  if (!describe || !(native->host_has = find_function(code, "aot_host_has")) ||
      !(native->open = find_function(code, "aot_open")) ||
      !(native->workspace_bytes = find_function(code, "aot_workspace_bytes")) ||
      !(native->run = find_function(code, "aot_run")) ||
      !(native->sample = find_function(code, "aot_sample")) ||
      !(native->close = find_function(code, "aot_close")))
    return damaged(path.text, "it lacks a function", error);
  if (describe()->abi_version > AOT_ABI_VERSION)
    return fail(error, AOTPACK_UNSUPPORTED,
                "%s has ABI version %u, and this library calls up to version %d. Use the library "
                "that was unpacked with it.",
                path.text, describe()->abi_version, AOT_ABI_VERSION);
  native->run_with_pauses = find_function(code, "aot_run_with_pauses");
  native->variant = variant;
  return AOTPACK_OK;
}

static aotpack_status check_features(const Native *native, VariantRecord variant,
                                     aotpack_error *error) {
  char *rest;
  for (char *feature = strtok_r(variant.features, " ", &rest); feature;
       feature = strtok_r(NULL, " ", &rest))
    if (!native->host_has(feature))
      return fail(error, AOTPACK_UNSUPPORTED, "the %s variant needs %s, which this CPU lacks",
                  variant.name, feature);
  return AOTPACK_OK;
}

// Checks the loaded variant against the next that this CPU runs, since its build may have had no
// CPU that could run it.
static aotpack_status check_results(const Native *native, const Description *d,
                                    aotpack_error *error) {
  __typeof__(aot_agrees_with) *agrees_with = find_function(native->code, "aot_agrees_with");
  const VariantRecord *next = native->variant + 1, *end = d->variants.items + d->variants.count;
  while (next < end && check_features(native, *next, NULL) != AOTPACK_OK) next++;
  if (next == end || !agrees_with) return AOTPACK_OK;
  Native other = {};
  aotpack_status status = load(&other, d, next, error);
  __typeof__(aot_probe) *probe =
      status == AOTPACK_OK ? find_function(other.code, "aot_probe") : NULL;
  if (probe && !agrees_with(probe))
    status = fail(error, AOTPACK_UNSUPPORTED,
                  "on this CPU the %s variant does not give the results of %s",
                  native->variant->name, next->name);
  if (other.code) close_code(other.code);
  return status;
}

static aotpack_status load_variant(Native *native, const Description *d,
                                   const VariantRecord *variant, aotpack_error *error) {
  TRY(check_features(native, *variant, error));
  if (variant != native->variant) TRY(load(native, d, variant, error));
  return check_results(native, d, error);
}

static aotpack_status no_such_variant(const Description *d, const char *name,
                                      aotpack_error *error) {
  char names[256] = "";
  for (size_t i = 0, used = 0; i < d->variants.count && used < sizeof names; i++)
    used += snprintf(names + used, sizeof names - used, "%s%s", i ? ", " : "",
                     d->variants.items[i].name);
  return fail(error, AOTPACK_INVALID_ARGUMENT, "this model has no variant %s, only %s", name,
              names);
}

static aotpack_status load_best(Native *native, const Description *d, const char *name,
                                aotpack_error *error) {
  // The last variant runs on any CPU of the platform, so it does the feature detection.
  const VariantRecord *last = &d->variants.items[d->variants.count - 1];
  TRY(load(native, d, last, error));
  for (const VariantRecord *variant = d->variants.items; variant <= last; variant++) {
    if (name && strcmp(name, variant->name)) continue;
    aotpack_error reason;
    aotpack_status status = load_variant(native, d, variant, &reason);
    if (status == AOTPACK_UNSUPPORTED && !name && variant < last) continue;
    return status == AOTPACK_OK ? status : fail(error, status, "%s", reason.message);
  }
  return no_such_variant(d, name, error);
}

aotpack_status native_open(Native *native, const Description *d, const char *variant,
                           uint32_t threads, aotpack_error *error) {
  TRY(load_best(native, d, variant, error));
  aot_options options = {.size = sizeof options,
                         .threads = threads,
                         .weights = native->weights.data,
                         .weights_bytes = native->weights.size};
  const char *fault = native->open(&options, &native->session);
  if (fault && !strcmp(fault, "out of memory")) return out_of_memory(error);
  return fault ? fail(error, AOTPACK_FAILED, "cannot open %s: %s", d->path.text, fault)
               : AOTPACK_OK;
}

void native_close(Native *native) {
  if (native->session) native->close(native->session);
  if (native->code) close_code(native->code);
  unwatch(&native->weights);
  unmap(&native->workspace);
}
