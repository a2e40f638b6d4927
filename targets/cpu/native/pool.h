// A persistent thread pool. The caller works too, and never waits for a thread that holds no task.
#pragma once

// Otherwise longjmp on Windows unwinds each frame, and ours have nothing to clean up.
#define __USE_MINGW_SETJMP_NON_SEH
#include <setjmp.h>
#include <stddef.h>
#include <stdint.h>

enum { CACHE_LINE = 64 };

typedef struct Pool Pool;
typedef void Task(const void *job, size_t index);

Pool *pool_start(size_t threads);  // NULL on failure
void pool_stop(Pool *pool);
size_t pool_threads(const Pool *pool);

uint64_t now_ns(void);

// While these are set, pool_run stops between tasks as aot_run_with_pauses says.
typedef struct {
  uint64_t (*pause)(void);
  uint64_t deadline_ns;
  jmp_buf cancelled;
} Pauses;

void pool_set_pauses(Pool *pool, Pauses *pauses);

// Calls task(job, i) once for every i below count, and returns when all have finished.
void pool_run(Pool *pool, Task *task, const void *job, size_t count);

// The same for `rows` rows of about `width` elements, grouped to amortize the cost of a task.
void pool_run_rows(Pool *pool, Task *row_task, const void *job, size_t rows, size_t width);
