// Takes the place of the kernels' own ptx.h, whose guard it sets. It follows the PTX manual.
#define PTX_H

using Half = unsigned short;
using Half2 = unsigned;
struct float2 {
  float x, y;
};
struct uint2 {
  unsigned x, y;
};
struct uint4 {
  unsigned x, y, z, w;
};

static float2 to_floats(Half2 pair) {
  _Float16 halves[2];
  memcpy(halves, &pair, sizeof pair);
  return {halves[0], halves[1]};
}

static Half2 to_halves(float first, float second) {
  _Float16 halves[] = {(_Float16)first, (_Float16)second};
  Half2 pair;
  memcpy(&pair, halves, sizeof pair);
  return pair;
}

static Half2 multiply(Half2 a, Half2 b) {
  return to_halves(to_floats(a).x * to_floats(b).x, to_floats(a).y * to_floats(b).y);
}

static Half2 subtract(Half2 a, Half2 b) {
  return to_halves(to_floats(a).x - to_floats(b).x, to_floats(a).y - to_floats(b).y);
}

static void mma(float (&sums)[4], const Half2 (&a)[4], const Half2 (&b)[2]) {
  static float2 rows[16][8], columns[8][8];
  int quad = threadIdx.x % 32 / 4, lane = threadIdx.x % 4;
  for (int i = 0; i < 4; i++) rows[quad + i % 2 * 8][lane + i / 2 * 4] = to_floats(a[i]);
  for (int i = 0; i < 2; i++) columns[quad][lane + i * 4] = to_floats(b[i]);
  pause_thread(AT_SHUFFLE);
  for (int i = 0; i < 4; i++) {
    for (int pair = 0; pair < 8; pair++) {
      float2 left = rows[quad + i / 2 * 8][pair], right = columns[2 * lane + i % 2][pair];
      sums[i] += left.x * right.x + left.y * right.y;
    }
  }
  pause_thread(AT_SHUFFLE);
}

template <class T>
T load_early(const T *address) {
  return *address;
}

static void let_next_kernel_start() {}
static void wait_for_earlier_kernels() {}
