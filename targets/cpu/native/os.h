// Threads, clocks and aligned memory, which the two kinds of system name differently.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#include "os_windows.h"
#else
#include "os_posix.h"
#endif
