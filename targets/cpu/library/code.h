// One variant of the model's compiled code. A shared library loads it from a file, and a static
// library has it linked in.
#pragma once

#include "description.h"

typedef struct Code Code;

aotpack_status open_code(const Description *description, const VariantRecord *variant, Code **code,
                         aotpack_error *error);

// A function of abi.h, or NULL.
void *find_function(Code *code, const char *name);

void close_code(Code *code);
