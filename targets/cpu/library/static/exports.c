// This is compiled with each variant, so its names get that variant's prefix.
#include "exports.h"

#include "abi.h"

#define EXPORT(name) {#name, (void *)name}

const Export EXPORTS[] = {
    EXPORT(aot_describe),
    EXPORT(aot_host_has),
    EXPORT(aot_probe),
    EXPORT(aot_agrees_with),
    EXPORT(aot_open),
    EXPORT(aot_workspace_bytes),
    EXPORT(aot_run),
    EXPORT(aot_run_with_pauses),
    EXPORT(aot_sample),
    EXPORT(aot_close),
    {},
};
