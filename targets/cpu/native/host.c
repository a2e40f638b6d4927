// Feature detection. Hosts ask a platform's last variant, which any of its CPUs can load.
#include <string.h>

#include "abi.h"

#if defined(__x86_64__)
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
enum { YMM_STATE = 0x06, ZMM_STATE = 0xe6, TILE_STATE = 0x60000 };

static const struct {
  const char *name;
  unsigned leaf, subleaf, reg, bit, state;
} FEATURES[] = {
    {"fma", 1, 0, ECX, 12, YMM_STATE},       {"f16c", 1, 0, ECX, 29, YMM_STATE},
    {"avx2", 7, 0, EBX, 5, YMM_STATE},       {"avx512f", 7, 0, EBX, 16, ZMM_STATE},
    {"avx512dq", 7, 0, EBX, 17, ZMM_STATE},  {"avx512bw", 7, 0, EBX, 30, ZMM_STATE},
    {"avx512vl", 7, 0, EBX, 31, ZMM_STATE},  {"avx512vnni", 7, 0, ECX, 11, ZMM_STATE},
    {"avxvnni", 7, 1, EAX, 4, YMM_STATE},    {"amx_tile", 7, 0, EDX, 24, TILE_STATE},
    {"amx_int8", 7, 0, EDX, 25, TILE_STATE},
};

// A wide register is usable only if the operating system saves it.
static unsigned saved_state(void) {
  unsigned r[4], low, high;
  if (!__get_cpuid(1, r, r + 1, r + 2, r + 3) || !(r[ECX] & bit_OSXSAVE)) return 0;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

#if defined(__linux__) && !defined(__ANDROID__)
#include <sys/syscall.h>
#include <unistd.h>

enum { ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };

// Linux lets a process use AMX only once it has asked.
static int may_use_tiles(void) {
  return !syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA);
}
#else
static int may_use_tiles(void) { return 0; }
#endif

static int may_use(unsigned state) {
  return (saved_state() & state) == state && (state != TILE_STATE || may_use_tiles());
}

int aot_host_has(const char *feature) {
  for (size_t i = 0; i < sizeof FEATURES / sizeof *FEATURES; i++) {
    unsigned r[4];
    if (strcmp(feature, FEATURES[i].name)) continue;
    return __get_cpuid_count(FEATURES[i].leaf, FEATURES[i].subleaf, r, r + 1, r + 2, r + 3) &&
           (r[FEATURES[i].reg] >> FEATURES[i].bit & 1) && may_use(FEATURES[i].state);
  }
  return 0;
}

#elif defined(__APPLE__)
#include <sys/sysctl.h>

// Systems before iOS 15 and macOS 12 lack these names, and so seem to lack the features.
static int is_set(const char *name) {
  int value = 0;
  size_t size = sizeof value;
  return !sysctlbyname(name, &value, &size, NULL, 0) && value;
}

int aot_host_has(const char *feature) {
  if (!strcmp(feature, "i8mm")) return is_set("hw.optional.arm.FEAT_I8MM");
  return !strcmp(feature, "dotprod") && is_set("hw.optional.arm.FEAT_DotProd");
}

#else
#include <sys/auxv.h>

enum { DOTPROD_BIT = 1 << 20, I8MM_BIT = 1 << 13 };  // not every C library has names for them

int aot_host_has(const char *feature) {
  if (!strcmp(feature, "i8mm")) return (getauxval(AT_HWCAP2) & I8MM_BIT) != 0;
  return !strcmp(feature, "dotprod") && getauxval(AT_HWCAP) & DOTPROD_BIT;
}

#endif
