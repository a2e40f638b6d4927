#include "cores.h"

#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static long allowed_cores(void) {
#ifdef __linux__
  cpu_set_t cores;
  if (!sched_getaffinity(0, sizeof cores, &cores)) return CPU_COUNT(&cores);
#endif
  long online = sysconf(_SC_NPROCESSORS_ONLN);
  return online < 1 ? 1 : online;
}

static FILE *open_in(const char *folder, const char *name) {
  char path[PATH_MAX];
  bool fits = snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX;
  return fits ? fopen(path, "re") : NULL;
}

// How many of the file's first two words are numbers.
static int read_numbers(const char *folder, const char *name, long *first, long *second) {
  FILE *file = open_in(folder, name);
  if (!file) return 0;
  int count = fscanf(file, "%ld %ld", first, second);
  fclose(file);
  return count;
}

// Applies the CPU quota of cgroups v2 or v1. "max" and -1 mean no limit.
static long within_quota(long cores, const char *group) {
  long quota = 0, period = 0, unused;
  if (read_numbers(group, "cpu.max", &quota, &period) != 2) {
    read_numbers(group, "cpu.cfs_quota_us", &quota, &unused);
    read_numbers(group, "cpu.cfs_period_us", &period, &unused);
  }
  long limit = quota > 0 && period > 0 ? (quota - 1) / period + 1 : cores;
  return limit < cores ? limit : cores;
}

// `line` is "NUMBER:CONTROLLERS:/PATH". That group and each of its ancestors can set a limit.
static long within_quotas(long cores, const char *root, char *line) {
  strsep(&line, ":");
  const char *controllers = strsep(&line, ":"), *path = strsep(&line, "\n");
  if (!path) return cores;
  char group[PATH_MAX];
  int top = snprintf(group, sizeof group, "%s/sys/fs/cgroup/%s", root, controllers);
  if (top + strlen(path) >= sizeof group) return cores;
  for (char *end = stpcpy(group + top, path); end; end = strrchr(group + top, '/')) {
    *end = 0;
    cores = within_quota(cores, group);
  }
  return cores;
}

uint32_t usable_cores(const char *root) {
  long cores = allowed_cores();
  FILE *groups = open_in(root, "proc/self/cgroup");
  if (!groups) return cores;
  for (char line[PATH_MAX]; fgets(line, sizeof line, groups);)
    cores = within_quotas(cores, root, line);
  fclose(groups);
  return cores;
}
