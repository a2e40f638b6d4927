// Plain NEON, which every 64-bit Arm core has, such as a Raspberry Pi 4's.
#include "neon_registers.h"
#include "plain_byte_pairs.h"
