// windows_app DIR VARIANT: prints what a handle does to its process on Windows, and then the
// answer to a long prompt, which it first cancels half-way through a step.
#include <aotpack.h>
#include <stdio.h>
#include <windows.h>
// It needs windows.h.
#include <tlhelp32.h>

enum { THREADS = 4, PROMPT_TOKENS = 300, TOKENS = 24 };

static int count_threads(void) {
  HANDLE snapshot = CreateToolhelp32Snapshot(TH32CS_SNAPTHREAD, 0);
  THREADENTRY32 thread = {.dwSize = sizeof thread};
  int count = 0;
  for (BOOL more = Thread32First(snapshot, &thread); more; more = Thread32Next(snapshot, &thread))
    count += thread.th32OwnerProcessID == GetCurrentProcessId();
  CloseHandle(snapshot);
  return count;
}

static size_t mapped_bytes(void) {
  MEMORY_BASIC_INFORMATION region;
  size_t bytes = 0;
  for (char *at = NULL; VirtualQuery(at, &region, sizeof region); at += region.RegionSize)
    if (region.State == MEM_COMMIT && region.Type == MEM_MAPPED) bytes += region.RegionSize;
  return bytes;
}

static int may_write_weights(const char *folder) {
  char path[MAX_PATH];
  snprintf(path, sizeof path, "%s/cpu/weights.bin", folder);
  FILE *file = fopen(path, "r+b");
  return file && !fclose(file);
}

static int cancel_once(void *countdown) { return --*(int *)countdown == 0; }

static int print_id(const aotpack_token *token, void *context) {
  (void)context;
  return printf(" %d", token->id) < 0;
}

int main(int argc, char **argv) {
  if (argc != 3) return 2;
  int countdown = 2, threads = count_threads();
  size_t mapped = mapped_bytes();
  aotpack_options options = {.size = sizeof options,
                             .threads = THREADS,
                             .verify_checksums = 1,
                             .variant = argv[2],
                             .should_cancel = cancel_once,
                             .cancel_context = &countdown};
  aotpack_model *model;
  aotpack_error error;
  if (aotpack_open(argv[1], &options, &model, &error)) return puts(error.message) < 0;
  printf("%d %d %zu\n", count_threads() - threads, may_write_weights(argv[1]),
         mapped_bytes() - mapped);

  int32_t ids[PROMPT_TOKENS];
  for (int i = 0; i < PROMPT_TOKENS; i++) ids[i] = i;
  aotpack_prompt prompt = {.size = sizeof prompt, .token_ids = ids, .token_count = PROMPT_TOKENS};
  aotpack_sampling sampling = {.size = sizeof sampling, .max_tokens = TOKENS, .ignore_eos = 1};
  if (aotpack_generate(model, &prompt, &sampling, print_id, NULL, &error) != AOTPACK_CANCELLED)
    return 3;
  if (aotpack_generate(model, &prompt, &sampling, print_id, NULL, &error)) return 4;
  aotpack_close(model);
  printf("\n%d %d %zu\n", count_threads() - threads, may_write_weights(argv[1]),
         mapped_bytes() - mapped);
}
