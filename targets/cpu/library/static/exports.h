// A variant's functions by name, as dlsym would give them.
#pragma once

typedef struct {
  const char *name;  // NULL after the last
  void *function;
} Export;
