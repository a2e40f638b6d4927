// What the device was asked to do, as text for the tests.
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "device.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static FILE *journal;
static char *text;
static size_t text_size;

void record(const char *kind, const char *detail) {
  pthread_mutex_lock(&lock);
  if (!journal) journal = open_memstream(&text, &text_size);
  fprintf(journal, "%s %s\n", kind, detail);
  pthread_mutex_unlock(&lock);
}

void record_fault(const char *format, ...) {
  char message[400];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  record("fault", message);
}

const char *take_journal(void) {
  static char *taken;
  pthread_mutex_lock(&lock);
  free(taken);
  if (journal) fclose(journal);
  taken = text;
  journal = NULL;
  text = NULL;
  pthread_mutex_unlock(&lock);
  return taken ? taken : "";
}
