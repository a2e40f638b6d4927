// Work stealing. Each thread starts on its own queue of consecutive tasks, which keeps its reads
// sequential, and then steals from the others'. There is no barrier, so a preempted thread delays
// at most the one task that it holds.
#include "pool.h"

#include <stdalign.h>
#include <stdatomic.h>

#include "os.h"

enum {
  CALLER_SPIN_NS = 200000,   // longer than a task: past this, its thread was preempted
  WORKER_SPIN_NS = 20000,    // covers the gap between two ops
  WORKER_IDLE_NS = 1000000,  // covers the gap between two steps
  ELEMENTS_PER_TASK = 8192,
  TASKS_BETWEEN_PAUSES = 256,  // for each thread: enough that little time is lost at their end
  STACK_BYTES = 1 << 20,       // whatever the process's limit is: a kernel's frame nears 100 kB
};

typedef struct {
  // The end in the high half and the next task in the low, so that one add claims a task.
  alignas(CACHE_LINE) _Atomic uint64_t tasks;
  Pool *pool;
  Thread thread;
} TaskQueue;

// Where threads sleep until a counter changes.
typedef struct {
  Monitor monitor;
  _Atomic int sleepers;
} Event;

struct Pool {
  size_t threads;
  Event work_posted, work_done;
  _Atomic bool stopping;
  Pauses *pauses;
  alignas(CACHE_LINE) _Atomic size_t generation;
  // Read only while holding a task, when the caller cannot be changing them.
  Task *task;
  const void *job;
  alignas(CACHE_LINE) _Atomic size_t unfinished;
  TaskQueue queues[];
};

uint64_t now_ns(void) { return monotonic_ns(); }

static void cpu_relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

static void notify(Event *event) {
  if (!event->sleepers) return;
  monitor_lock(&event->monitor);
  monitor_wake_all(&event->monitor);
  monitor_unlock(&event->monitor);
}

// Spins, then yields, then sleeps, until the counter is no longer `seen`.
static void await_change(_Atomic size_t *counter, size_t seen, Event *event, uint64_t spin_ns,
                         uint64_t sleep_after_ns) {
  for (uint64_t start = now_ns(), waited = 0; waited < sleep_after_ns; waited = now_ns() - start) {
    for (int i = 0; i < 32; i++) {
      if (*counter != seen) return;
      cpu_relax();
    }
    if (waited > spin_ns) yield_thread();
  }
  monitor_lock(&event->monitor);
  event->sleepers++;
  while (*counter == seen) monitor_wait(&event->monitor);
  event->sleepers--;
  monitor_unlock(&event->monitor);
}

static bool has_task(uint64_t tasks) { return (uint32_t)tasks < tasks >> 32; }

static void run_and_steal(Pool *pool, size_t own) {
  size_t finished = 0;
  for (size_t i = 0; i < pool->threads; i++) {
    TaskQueue *queue = &pool->queues[(own + i) % pool->threads];
    for (uint64_t claim; has_task(queue->tasks) && has_task(claim = queue->tasks++); finished++)
      pool->task(pool->job, (uint32_t)claim);
  }
  if (finished && atomic_fetch_sub(&pool->unfinished, finished) == finished)
    notify(&pool->work_done);
}

static ThreadResult worker(void *argument) {
  TaskQueue *queue = argument;
  Pool *pool = queue->pool;
  for (size_t seen = 0;;) {
    await_change(&pool->generation, seen, &pool->work_posted, WORKER_SPIN_NS, WORKER_IDLE_NS);
    seen = pool->generation;
    if (pool->stopping) return 0;
    run_and_steal(pool, queue - pool->queues);
  }
}

static void run_tasks(Pool *pool, Task *task, const void *job, size_t start, size_t count) {
  if (count <= 1 || pool->threads == 1) {
    for (size_t i = 0; i < count; i++) task(job, start + i);
    return;
  }
  pool->task = task;
  pool->job = job;
  atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
  for (size_t i = 0; i < pool->threads; i++) {
    uint64_t first = start + count * i / pool->threads;
    uint64_t end = start + count * (i + 1) / pool->threads;
    atomic_store_explicit(&pool->queues[i].tasks, end << 32 | first, memory_order_release);
  }
  pool->generation++;
  notify(&pool->work_posted);
  run_and_steal(pool, 0);
  for (size_t left; (left = pool->unfinished);)
    await_change(&pool->unfinished, left, &pool->work_done, CALLER_SPIN_NS, CALLER_SPIN_NS);
}

static void pause_if_due(Pool *pool, Pauses *pauses) {
  if (now_ns() < pauses->deadline_ns) return;
  pool->pauses = NULL;  // other calls run meanwhile
  uint64_t granted_ns = pauses->pause();
  if (!granted_ns) longjmp(pauses->cancelled, 1);
  pauses->deadline_ns = now_ns() + granted_ns;
  pool->pauses = pauses;
}

void pool_run(Pool *pool, Task *task, const void *job, size_t count) {
  Pauses *pauses = pool->pauses;
  const size_t most = pauses ? TASKS_BETWEEN_PAUSES * pool->threads : count;
  for (size_t start = 0; start < count; start += most) {
    if (pauses) pause_if_due(pool, pauses);
    run_tasks(pool, task, job, start, count - start < most ? count - start : most);
  }
}

void pool_set_pauses(Pool *pool, Pauses *pauses) { pool->pauses = pauses; }

size_t pool_threads(const Pool *pool) { return pool->threads; }

typedef struct {
  Task *row_task;
  const void *job;
  size_t rows, groups;
} RowGroups;

static void run_row_group(const void *job, size_t index) {
  const RowGroups *all = job;
  size_t end = all->rows * (index + 1) / all->groups;
  for (size_t row = all->rows * index / all->groups; row < end; row++) all->row_task(all->job, row);
}

void pool_run_rows(Pool *pool, Task *row_task, const void *job, size_t rows, size_t width) {
  size_t most_rows = (ELEMENTS_PER_TASK + width - 1) / width;
  RowGroups all = {row_task, job, rows, (rows + most_rows - 1) / most_rows};
  pool_run(pool, run_row_group, &all, all.groups);
}

Pool *pool_start(size_t threads) {
  Pool *pool = allocate_aligned(CACHE_LINE, sizeof(Pool) + threads * sizeof(TaskQueue));
  if (!pool) return NULL;
  *pool = (Pool){
      .threads = threads,
      .work_posted = {MONITOR_INITIALIZER, 0},
      .work_done = {MONITOR_INITIALIZER, 0},
  };
  for (size_t i = 0; i < threads; i++) pool->queues[i] = (TaskQueue){.pool = pool};

  size_t started = 1;
  while (started < threads &&
         start_thread(&pool->queues[started].thread, worker, &pool->queues[started], STACK_BYTES))
    started++;
  if (started == threads) return pool;
  pool->threads = started;
  pool_stop(pool);
  return NULL;
}

void pool_stop(Pool *pool) {
  pool->stopping = true;
  pool->generation++;
  notify(&pool->work_posted);
  for (size_t i = 1; i < pool->threads; i++) join_thread(pool->queues[i].thread);
  free_aligned(pool);
}
