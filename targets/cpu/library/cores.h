// How many threads the process can keep busy. runtime/host.py does the same for Python.
#pragma once

#include <stdint.h>

// The cores in the affinity mask, or fewer under a cgroup's quota. /proc and /sys are beneath
// `root`, which is "" outside tests. posix/ and windows/ each implement this.
uint32_t usable_cores(const char *root);
