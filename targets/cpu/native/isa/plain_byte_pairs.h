// dot_byte_pairs from multiplies of 16-bit words, which every vector unit has.
INLINE Ints dot_byte_pairs(Ints sum, Ints weights, int32_t x) {
  typedef uint16_t Wrapping __attribute__((ext_vector_type(2 * LANES)));
  const Wrapping w = BITS_AS(Wrapping, weights);
  const Words bytes = BITS_AS(Words, (Ints)x), even = BITS_AS(Words, BITS_AS(Wrapping, bytes) << 8);
  const Wrapping products =
      (w & 0xff) * BITS_AS(Wrapping, even >> 8) + (w >> 8) * BITS_AS(Wrapping, bytes >> 8);
  return BITS_AS(Ints, BITS_AS(Wrapping, sum) + products);
}
