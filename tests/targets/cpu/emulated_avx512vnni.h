// The real header over emulated instructions, so that its tiles and layouts run on AVX2.
#include "emulated_dots.h"
#include "isa/avx512vnni.h"
