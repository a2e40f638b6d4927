// os.h for Linux, Android, macOS and iOS.
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>

typedef pthread_t Thread;
typedef void *ThreadResult;

// It blocks all signals, so that the host's signals go to the host's threads.
static inline bool start_thread(Thread *thread, ThreadResult (*run)(void *), void *argument,
                                size_t stack_bytes) {
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, stack_bytes);
  bool has_started = !pthread_create(thread, &attributes, run, argument);
  pthread_attr_destroy(&attributes);
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
  return has_started;
}

static inline void join_thread(Thread thread) { pthread_join(thread, NULL); }
static inline void yield_thread(void) { sched_yield(); }

typedef struct {
  pthread_mutex_t mutex;
  pthread_cond_t changed;
} Monitor;
#define MONITOR_INITIALIZER {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER}

static inline void monitor_lock(Monitor *m) { pthread_mutex_lock(&m->mutex); }
static inline void monitor_unlock(Monitor *m) { pthread_mutex_unlock(&m->mutex); }
static inline void monitor_wait(Monitor *m) { pthread_cond_wait(&m->changed, &m->mutex); }
static inline void monitor_wake_all(Monitor *m) { pthread_cond_broadcast(&m->changed); }

static inline uint64_t monotonic_ns(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec;
}

// Android has aligned_alloc only from API level 28.
static inline void *allocate_aligned(size_t alignment, size_t bytes) {
  void *memory;
  return posix_memalign(&memory, alignment, bytes) ? NULL : memory;
}

static inline void free_aligned(void *memory) { free(memory); }
