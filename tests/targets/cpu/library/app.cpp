// app DIR: a C++ host. Each of two threads with small stacks answers on a handle of its own.
#include <aotpack.h>
#include <pthread.h>

#include <cstdio>
#include <string>

constexpr size_t DOCUMENTED_STACK = 256 << 10;

struct Job {
  const char *folder;
  std::string answer;
  pthread_t thread;
};

static void *answer(void *argument) {
  Job *job = static_cast<Job *>(argument);
  aotpack_prompt prompt{};
  prompt.size = sizeof prompt;
  prompt.text = "Il était une fois";
  aotpack_sampling sampling{};
  sampling.size = sizeof sampling;
  sampling.max_tokens = 24;
  auto append = [](const aotpack_token *token, void *text) {
    static_cast<std::string *>(text)->append(token->text, token->text_bytes);
    return 0;
  };
  aotpack_model *model;
  aotpack_error error;
  if (aotpack_open(job->folder, nullptr, &model, &error) ||
      aotpack_generate(model, &prompt, &sampling, append, &job->answer, &error))
    job->answer = error.message;
  aotpack_close(model);
  return nullptr;
}

int main(int, char **argv) {
  pthread_attr_t small;
  if (pthread_attr_init(&small) || pthread_attr_setstacksize(&small, DOCUMENTED_STACK)) return 1;
  Job jobs[] = {{argv[1], "", {}}, {argv[1], "", {}}};
  for (Job &job : jobs)
    if (pthread_create(&job.thread, &small, answer, &job)) return 1;
  for (Job &job : jobs) {
    pthread_join(job.thread, nullptr);
    job.answer += '\n';
    fwrite(job.answer.data(), 1, job.answer.size(), stdout);
  }
}
