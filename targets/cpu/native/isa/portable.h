// Plain vector C, for any CPU.
#define ACCUMULATORS 2
#define DOT_DEPTH 2

typedef uint32_t Bits __attribute__((ext_vector_type(LANES)));

INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

INLINE Floats from_f16(Halves x) {
  Bits bits = CONVERT(Bits, x), magnitude = (bits & 0x7fff) << 13;
  // The product moves the exponent's bias from 15 to 127, and normalizes subnormals.
  Bits finite = BITS_AS(Bits, BITS_AS(Floats, magnitude) * 0x1p112f);
  Bits value = magnitude >= 0x7c00 << 13 ? magnitude | 0x7f800000 : finite;
  return BITS_AS(Floats, value | (bits & 0x8000) << 16);
}

INLINE Halves to_f16(Floats x) {
  Bits bits = BITS_AS(Bits, x), magnitude = bits & 0x7fffffff;
  // Beside 0.5, a float's last bit is worth a float16 subnormal's.
  Bits subnormal = BITS_AS(Bits, BITS_AS(Floats, magnitude) + 0.5f) - 0x3f000000;
  Bits normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  Bits special = magnitude > 0x7f800000 ? (Bits)0x7e00 : (Bits)0x7c00;
  Bits value = magnitude < 113 << 23 ? subnormal : magnitude < 143 << 23 ? normal : special;
  return CONVERT(Halves, value | (bits >> 16 & 0x8000));
}

// Beside 1.5 * 2^23, a float's last bit is worth one. Exact below 2^22.
INLINE Ints round_to_int(Floats x) {
  return BITS_AS(Ints, BITS_AS(Bits, x + 0x1.8p23f) - 0x4b400000);
}

INLINE Ints dot(Ints sum, Ints weights, int32_t x) {
  typedef int16_t Words __attribute__((ext_vector_type(2 * LANES)));
  Words w = BITS_AS(Words, weights), pair = BITS_AS(Words, (Ints)x);
  return sum + (CONVERT(Ints, w.even) * CONVERT(Ints, pair.even) +
                CONVERT(Ints, w.odd) * CONVERT(Ints, pair.odd));
}
