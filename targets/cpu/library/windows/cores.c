#include "cores.h"

#include "wide.h"

// The mask is 0 for a process that spans several processor groups.
uint32_t usable_cores(const char *root) {
  (void)root;
  DWORD_PTR allowed = 0, all;
  GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
  return allowed ? (uint32_t)__builtin_popcountll(allowed)
                 : GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}
