// os.h for Windows.
#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <process.h>
#include <windows.h>

typedef HANDLE Thread;
typedef unsigned ThreadResult;

static inline bool start_thread(Thread *thread, ThreadResult (*run)(void *), void *argument,
                                size_t stack_bytes) {
  *thread = (HANDLE)_beginthreadex(NULL, stack_bytes, run, argument,
                                   STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
  return *thread;
}

static inline void join_thread(Thread thread) {
  WaitForSingleObject(thread, INFINITE);
  CloseHandle(thread);
}

static inline void yield_thread(void) { SwitchToThread(); }

typedef struct {
  SRWLOCK mutex;
  CONDITION_VARIABLE changed;
} Monitor;
#define MONITOR_INITIALIZER {SRWLOCK_INIT, CONDITION_VARIABLE_INIT}

static inline void monitor_lock(Monitor *m) { AcquireSRWLockExclusive(&m->mutex); }
static inline void monitor_unlock(Monitor *m) { ReleaseSRWLockExclusive(&m->mutex); }
static inline void monitor_wait(Monitor *m) {
  SleepConditionVariableSRW(&m->changed, &m->mutex, INFINITE, 0);
}
static inline void monitor_wake_all(Monitor *m) { WakeAllConditionVariable(&m->changed); }

static inline uint64_t monotonic_ns(void) {
  LARGE_INTEGER now, frequency;
  QueryPerformanceCounter(&now);
  QueryPerformanceFrequency(&frequency);
  const uint64_t ticks = now.QuadPart, per_second = frequency.QuadPart;
  return ticks / per_second * 1000000000 + ticks % per_second * 1000000000 / per_second;
}

static inline void *allocate_aligned(size_t alignment, size_t bytes) {
  return _aligned_malloc(bytes, alignment);
}

static inline void free_aligned(void *memory) { _aligned_free(memory); }
