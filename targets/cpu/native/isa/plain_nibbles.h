// dot_nibbles from multiplies of 16-bit words, which every vector unit has.
INLINE Ints dot_nibbles(Ints sum, Ints weights, int32_t x) {
  Words w = BITS_AS(Words, weights), bytes = BITS_AS(Words, (Ints)x);
  Words products = (w & 0xff) * (bytes << 8 >> 8) + (w >> 8) * (bytes >> 8);
  return BITS_AS(Ints, BITS_AS(Words, sum) + products);
}
