// The instructions that CUDA C++ has no words for without its headers, which NVRTC lacks.
#ifndef PTX_H
#define PTX_H

using Half = unsigned short;
using Half2 = unsigned;  // the first is in the low bits

__device__ float2 to_floats(Half2 pair) {
  float2 floats;
  asm("{.reg .f16 x, y; mov.b32 {x, y}, %2; cvt.f32.f16 %0, x; cvt.f32.f16 %1, y;}"
      : "=f"(floats.x), "=f"(floats.y)
      : "r"(pair));
  return floats;
}

__device__ Half2 to_halves(float first, float second) {
  Half2 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

__device__ Half2 multiply(Half2 a, Half2 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__device__ Half2 subtract(Half2 a, Half2 b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// A warp adds [16, 16] times [16, 8] to [16, 8], on a tensor core.
__device__ void mma(float (&sums)[4], const Half2 (&a)[4], const Half2 (&b)[2]) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// These loads start where they are written, and not where their result is first used.
__device__ uint4 load_early(const uint4 *address) {
  uint4 x;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "l"(address));
  return x;
}

__device__ uint2 load_early(const uint2 *address) {
  uint2 x;
  asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(x.x), "=r"(x.y) : "l"(address));
  return x;
}

// From compute capability 9.0, a kernel starts while those before it still run. Until it has
// waited for them it may write nothing, and read only what no kernel of the step writes.
__device__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

#endif
