#pragma once

#include "description.h"

// Gives the description the variants that are linked in.
void list_variants(Description *description);
