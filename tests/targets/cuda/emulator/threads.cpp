// Runs sampler.cu on the host, with a coroutine for each thread. A warp runs alone from one barrier
// to the next, so a barrier that is missing gives a wrong answer.
#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __launch_bounds__(threads)
#define __shared__ static

enum Pause { AT_SHUFFLE, AT_BARRIER, AT_END };
static struct {
  int x;
} threadIdx, blockIdx;
static void pause_thread(Pause pause);

static void __syncthreads() { pause_thread(AT_BARRIER); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int lane_mask) {
  static T values[32];
  values[threadIdx.x % 32] = value;
  pause_thread(AT_SHUFFLE);
  value = values[threadIdx.x % 32 ^ lane_mask];
  pause_thread(AT_SHUFFLE);
  return value;
}

template <class T>
T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
T max(T a, T b) {
  return a > b ? a : b;
}
static void atomicAdd(int *sum, int value) { *sum += value; }
static void atomicMax(unsigned long long *most, unsigned long long value) {
  *most = max(*most, value);
}

static unsigned __float_as_uint(float value) {
  unsigned bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

static float __ldg(const float *address) { return *address; }

#include "sampler.cu"

// Only a thread's start takes setcontext, which makes a system call each time.
static jmp_buf scheduler, threads[THREADS];
static char stacks[THREADS][16 << 10];
static Pause last_pause;
static void **arguments;

static void pause_thread(Pause pause) {
  last_pause = pause;
  if (!_setjmp(threads[threadIdx.x])) _longjmp(scheduler, 1);
}

static void run_thread() {
  while (true) {
    pause_thread(AT_END);
    sample_tokens(*(float **)arguments[0], *(int *)arguments[1], *(Draw **)arguments[2]);
  }
}

static void start_thread(int thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stacks[thread], .ss_size = sizeof stacks[thread]};
  makecontext(&context, run_thread, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

static void resume_thread(int thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(threads[thread], 1);
}

static void run_warp(int warp) {
  do {
    for (int lane = 0; lane < LANES; lane++) resume_thread(warp * LANES + lane);
  } while (last_pause == AT_SHUFFLE);
}

extern "C" void launch(int blocks, void **kernel_arguments) {
  arguments = kernel_arguments;
  for (int thread = 0; thread < THREADS; thread++) start_thread(thread);
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    do {
      for (int warp = 0; warp < WARPS; warp++) run_warp(warp);
    } while (last_pause != AT_END);
  }
}
