// count_cores ROOT: prints the default thread count of a machine with 8 cores and those cgroups.
#include "cores.h"

#include <sched.h>
#include <stdio.h>

int __wrap_sched_getaffinity(pid_t process, size_t size, cpu_set_t *cores) {
  CPU_ZERO_S(size, cores);
  for (int core = 0; core < 8; core++) CPU_SET_S(core, size, cores);
  return process;
}

int main(int argc, char **argv) { return argc != 2 || printf("%u", usable_cores(argv[1])) < 0; }
