// Runs the kernel KERNEL of the file SOURCE on the host, with a coroutine for each thread. A warp
// runs alone from one barrier to the next, so a barrier that is missing gives a wrong answer.
#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <utility>

#define __device__
#define __global__
#define __launch_bounds__(threads)
#define __shared__ static

enum Pause { AT_SHUFFLE, AT_BARRIER, AT_END };
static struct {
  int x, y, z;
} threadIdx, blockIdx, gridDim;
static void pause_thread(Pause pause);

static void __syncthreads() { pause_thread(AT_BARRIER); }

static void __threadfence() {}

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  static T values[32];
  values[threadIdx.x % 32] = value;
  pause_thread(AT_SHUFFLE);
  value = values[lane & 31];
  pause_thread(AT_SHUFFLE);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int lane_mask) {
  return __shfl_sync(lanes, value, threadIdx.x ^ lane_mask);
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

static unsigned atomicInc(unsigned *count, unsigned most) {
  return std::exchange(*count, *count >= most ? 0 : *count + 1);
}

static unsigned __byte_perm(unsigned low, unsigned high, unsigned places) {
  unsigned long long both = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= (both >> 8 * (places >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

static unsigned __float_as_uint(float value) {
  unsigned bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

static float __ldg(const float *address) { return *address; }
static float rsqrtf(float x) { return 1 / sqrtf(x); }

#include "ptx.h"
#include SOURCE

// Only a thread's start takes setcontext, which makes a system call each time.
static jmp_buf scheduler, threads[THREADS];
static char stacks[THREADS][16 << 10];
static Pause last_pause;
static void **arguments;

static void pause_thread(Pause pause) {
  last_pause = pause;
  if (!_setjmp(threads[threadIdx.x])) _longjmp(scheduler, 1);
}

template <class... Types, size_t... PLACES>
void call(void (*kernel)(Types...), std::index_sequence<PLACES...>) {
  kernel(*(Types *)arguments[PLACES]...);
}

template <class... Types>
void call(void (*kernel)(Types...)) {
  call(kernel, std::index_sequence_for<Types...>());
}

static void run_thread() {
  while (true) {
    pause_thread(AT_END);
    call(KERNEL);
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

static void run_block() {
  do {
    for (int warp = 0; warp < WARPS; warp++) run_warp(warp);
  } while (last_pause != AT_END);
}

extern "C" void launch(int width, int height, int depth, void **kernel_arguments) {
  arguments = kernel_arguments;
  gridDim = {width, height, depth};
  for (int thread = 0; thread < THREADS; thread++) start_thread(thread);
  for (int block = 0; block < width * height * depth; block++) {
    blockIdx = {block % width, block / width % height, block / width / height};
    run_block();
  }
}
