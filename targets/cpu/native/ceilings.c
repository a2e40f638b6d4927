// Microbenchmarks of memory bandwidth and peak integer throughput, for the roofline.
#include "session.h"
#include "tile.h"

enum { READ_TASK_BYTES = 4 << 20, STREAMS = 2, PREFETCH_BYTES = 4096 };

INLINE void do_not_optimize(Ints x) {
  volatile int32_t sink = __builtin_reduce_add(x);
  (void)sink;
}

static void read_task(const void *memory, size_t index) {
  const uint8_t *start = (const uint8_t *)memory + index * READ_TASK_BYTES;
  Ints sum = 0;
  for (size_t i = 0; i < READ_TASK_BYTES / STREAMS; i += sizeof sum)
    UNROLLED for (size_t s = 0; s < STREAMS; s++) {
      const uint8_t *from = start + s * READ_TASK_BYTES / STREAMS + i;
      __builtin_prefetch(from + PREFETCH_BYTES);
      sum += LOAD(Ints, from);
    }
  do_not_optimize(sum);
}

void aot_read_memory(aot_session *session, const void *memory, uint64_t bytes) {
  pool_run(session->pool, read_task, memory, bytes / READ_TASK_BYTES);
}

#ifdef UNSIGNED_WEIGHTS
#define BYTE_DOT dot_bytes
#else
#define BYTE_DOT dot_byte_pairs
#endif

static void multiply_task(const void *rounds, size_t) {
  // The factors are volatile, or the compiler would compute each product once.
  volatile int32_t x = 1;
  volatile Ints weights = 1;
  enum { VECTORS = ACCUMULATORS / TILE_ROWS };
  Ints sums[TILE_ROWS][VECTORS] = {};
  for (uint64_t i = 0; i < *(const uint64_t *)rounds; i++) {
    Ints w[VECTORS];
    UNROLLED for (int v = 0; v < VECTORS; v++) w[v] = weights;
    UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
      int32_t factor = x;
      UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = BYTE_DOT(sums[r][v], w[v], factor);
    }
  }
  FOR_TILE(r, TILE_ROWS, v, VECTORS) do_not_optimize(sums[r][v]);
}

uint64_t aot_multiply_integers(aot_session *session, uint64_t rounds) {
  size_t threads = pool_threads(session->pool);
  pool_run(session->pool, multiply_task, &rounds, threads);
  return threads * rounds * ACCUMULATORS * LANES * sizeof(int32_t) * 2;
}
