// Hosts a step library for tests/support/emulation.py, so that it can run under qemu.
//
// usage: remote_host LIBRARY WEIGHTS THREADS [FEATURE...]
// It exits with 3 if the CPU lacks a feature. Then it answers calls on standard input: program,
// tallest, count, and for each tensor its kind, rows and columns, then an input's data.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "abi.h"

enum { INPUT, OUTPUT, CACHE, STATE, MAX_TENSORS = 64 };

#define CALL(name, ...) ((typeof(&name))dlsym(library, #name))(__VA_ARGS__)

static void require(int condition, const char *message) {
  if (!condition) fprintf(stderr, "%s\n", message), exit(1);
}

static void *allocate(size_t bytes) { return aligned_alloc(64, bytes / 64 * 64 + 64); }

static int64_t read_number(void) {
  int64_t number;
  if (fread(&number, sizeof number, 1, stdin) != 1) exit(0);
  return number;
}

int main(int argc, char **argv) {
  void *library = dlopen(argv[1], RTLD_NOW);
  require(library != NULL, dlerror());
  for (int i = 4; i < argc; i++)
    if (!CALL(aot_host_has, argv[i])) return 3;

  FILE *file = fopen(argv[2], "rb");
  fseek(file, 0, SEEK_END);
  size_t size = ftell(file);
  rewind(file);
  void *weights = allocate(size), *kept[STATE + 1] = {0};
  require(fread(weights, 1, size, file) == size, "cannot read the weights");
  aot_options options = {sizeof options, atoi(argv[3]), weights, size};
  aot_session *session;
  const char *fault = CALL(aot_open, &options, &session);
  require(!fault, fault);

  for (;;) {
    aot_tensor tensors[MAX_TENSORS];
    int64_t kinds[MAX_TENSORS];
    aot_call call = {.size = sizeof call, .program = read_number(), .tensors = tensors};
    call.workspace_bytes = CALL(aot_workspace_bytes, call.program, read_number());
    call.workspace = allocate(call.workspace_bytes);
    call.tensor_count = read_number();
    for (size_t i = 0; i < call.tensor_count; i++) {
      int64_t kind = kinds[i] = read_number(), rows = read_number(), columns = read_number();
      size_t count = rows * columns;
      if (kind >= CACHE && !kept[kind]) kept[kind] = allocate(count);
      tensors[i] = (aot_tensor){kind >= CACHE ? kept[kind] : allocate(4 * count), rows, columns};
      if (kind == INPUT) require(fread(tensors[i].data, 4, count, stdin) == count, "short input");
    }
    fault = CALL(aot_run, session, &call);
    require(!fault, fault);
    for (size_t i = 0; i < call.tensor_count; i++) {
      size_t count = tensors[i].rows * tensors[i].columns;
      if (kinds[i] == OUTPUT) fwrite(tensors[i].data, 4, count, stdout);
      if (kinds[i] < CACHE) free(tensors[i].data);
    }
    fflush(stdout);
    free(call.workspace);
  }
}
