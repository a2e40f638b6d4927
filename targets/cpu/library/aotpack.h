// libaotpack runs a model from the folder that `aotpack unpack` wrote.
//
// It has no global state, and never prints or exits. Each handle keeps one conversation, and takes
// one call at a time, from any thread with 256 KB of stack. Handles are independent of each other.
//
// A struct that you fill in begins with its size, and a field left at zero has its default:
//
//   aotpack_prompt prompt = {.size = sizeof prompt, .text = "Once upon a time"};
//
// An array is read only as far as its count, so one whose count is left at zero is empty.
//
// Structs grow only at the end, so a program keeps working with a later library. That may return
// new values of an enum: take any status but AOTPACK_OK as a failure, and any finish but
// AOTPACK_FINISH_NONE as the end.
#ifndef AOTPACK_H
#define AOTPACK_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if !defined(_WIN32)
#define AOTPACK_API __attribute__((visibility("default")))
#elif defined(AOTPACK_EXPORTS)
#define AOTPACK_API __declspec(dllexport)
#else
#define AOTPACK_API __declspec(dllimport)
#endif

typedef enum {
  AOTPACK_OK = 0,
  AOTPACK_CANCELLED = 1,         // a callback asked to stop
  AOTPACK_INVALID_ARGUMENT = 2,  // the message names it
  AOTPACK_TOO_LONG = 3,          // the prompt does not fit in the context
  AOTPACK_UNSUPPORTED = 4,       // by this model, this CPU or this version of the library
  AOTPACK_UNREADABLE = 5,        // a file is missing, or cannot be loaded
  AOTPACK_DAMAGED = 6,           // a file is not as it was written
  AOTPACK_OUT_OF_MEMORY = 7,
  AOTPACK_BUSY = 8,    // another call on this handle has not returned
  AOTPACK_FAILED = 9,  // the model could not run, or gave NaN
} aotpack_status;

// Says why, whenever a call does not return AOTPACK_OK. Any call takes NULL in its place.
typedef struct {
  char message[512];
} aotpack_error;

typedef struct aotpack_model aotpack_model;

typedef struct {
  uint32_t size;
  uint32_t threads;           // by default, the cores that the affinity mask and cgroup allow
  uint32_t max_model_len;     // in tokens, which bounds the cache; by default, the model's own
  uint32_t verify_checksums;  // not 0: read all weights and code, to find any damage
  const char *variant;        // such as "avx2"; by default, the fastest that this CPU runs
  // Called on the caller's thread before each generated token, and about every 10 ms while the
  // model computes anything longer. Anything but 0 cancels the call. It must not throw or longjmp.
  int (*should_cancel)(void *cancel_context);
  void *cancel_context;
} aotpack_options;

typedef struct {
  uint32_t size;
  uint32_t takes_text;  // 0 if prompts and answers are token ids only
  uint32_t vocab_size;
  uint32_t max_model_len;
  size_t embedding_width;  // 0 for a model that generates or classifies
  size_t cache_bytes;      // once max_model_len is reached; it is taken as the context grows
  const char *variant;
  uint32_t takes_messages, takes_images, takes_clips;  // where 0, such a prompt says why
  uint32_t label_count;                                // 0 but for a classifier or a reranker
  const char *const *labels;
} aotpack_info;

// A picture, or the frames of a clip: 8-bit sRGB, upright, from the top row down.
typedef struct {
  uint32_t size;
  uint32_t width, height;
  uint32_t channels;      // 3 for RGB, the default; 4 for RGBA, not premultiplied, shown on white
  size_t stride;          // bytes from one row to the next; by default, width * channels
  const uint8_t *pixels;  // a picture's
  const uint8_t *const *frames;  // or a clip's, evenly spaced in time; each of them is used
  size_t frame_count;
  double fps;  // how many of those frames there are to a second
  // The area that a picture or a frame is resized into; by default, the package's.
  uint32_t min_pixels, max_pixels;
} aotpack_image;

// One turn of a chat. Its text stays text, even where it spells a special token.
typedef struct {
  uint32_t size;
  const char *role;             // "system", "user" or "assistant"
  const char *text;             // UTF-8, ending in NUL; NULL for none
  const aotpack_image *images;  // they go before the text
  size_t image_count;
} aotpack_message;

// For a chat template that reads `enable_thinking`. Others pass over it.
typedef enum {
  AOTPACK_THINKING_DEFAULT = 0,
  AOTPACK_THINKING_ON = 1,
  AOTPACK_THINKING_OFF = 2,
} aotpack_thinking;

// Text, token ids or messages. Like all that a call is given, it need not outlast the call.
// Text follows an embedder's default prompt, if it has one. Token ids are taken as they are.
typedef struct {
  uint32_t size;
  uint32_t verbatim;  // not 0: put no start token, end token or default prompt around the text
  const char *text;   // UTF-8, ending in NUL
  const int32_t *token_ids;
  size_t token_count;
  const aotpack_message *messages;  // the whole chat so far, which the assistant answers
  size_t message_count;
  const aotpack_image *images;  // beside text: one for each of the model's placeholders in it
  size_t image_count;
  aotpack_thinking thinking;  // beside messages
  uint32_t reserved;          // must be 0
} aotpack_prompt;

typedef struct {
  uint32_t size;
  uint32_t max_tokens;       // by default, as many as the context has room for
  uint32_t ignore_eos;       // not 0: go on past the model's end tokens
  float temperature;         // 0 takes the likeliest token, and the next four fields do not matter
  uint32_t top_k;            // 0 for no limit
  float top_p;               // 0 or 1 for no limit
  float min_p;               // as a share of the likeliest token's probability
  uint64_t seed;             // the same seed gives the same answer
  float repetition_penalty;  // 0 or 1 for none
  float presence_penalty, frequency_penalty;  // from -2 to 2
  // Not 0: temperature, top_k, top_p, min_p and repetition_penalty are the model's own where they
  // are left at 0.
  uint32_t model_defaults;
  const char *const *stop;  // the answer ends before the first of these strings
  size_t stop_count;
} aotpack_sampling;

typedef enum {
  AOTPACK_FINISH_NONE = 0,
  AOTPACK_FINISH_STOP = 1,    // this is an end token, or it completes a stop string
  AOTPACK_FINISH_LENGTH = 2,  // max_tokens or max_model_len is reached
} aotpack_finish;

// One generated token. It and its text last until the callback returns.
typedef struct {
  uint32_t size;
  int32_t id;
  // The whole UTF-8 characters that it completes, perhaps none, and then a NUL. Special tokens
  // have no text, and bytes that make no character become U+FFFD. Text that could begin a stop
  // string is held back until it does not.
  const char *text;
  size_t text_bytes;
  aotpack_finish finish;
  uint32_t cached_tokens;  // how much of the prompt was in the cache already
} aotpack_token;

// Runs on the thread that called aotpack_generate. Returns 0 to go on, and anything else to cancel.
// Its first call comes only after the whole prompt is computed. It must not throw or longjmp.
typedef int aotpack_callback(const aotpack_token *token, void *context);

// On Windows, `folder` is UTF-8. `options` may be NULL. On failure, *model is NULL.
AOTPACK_API aotpack_status aotpack_open(const char *folder, const aotpack_options *options,
                                        aotpack_model **model, aotpack_error *error);

// The same for the model.data that `aotpack unpack --sources` wrote, which lies at `offset` in an
// open file, as an Android asset does. The descriptor stays yours, and may be closed at once.
// The weights are mapped in place if `offset` is a multiple of 64, and are otherwise copied.
// Only the static library has a model's code, so the shared one gives AOTPACK_UNSUPPORTED.
AOTPACK_API aotpack_status aotpack_open_fd(int descriptor, uint64_t offset, uint64_t length,
                                           const aotpack_options *options, aotpack_model **model,
                                           aotpack_error *error);

// The result lasts until aotpack_close.
AOTPACK_API const aotpack_info *aotpack_describe(const aotpack_model *model);

// Sets *count to the prompt's length in tokens, and writes as many of them as `capacity` allows.
// Like aotpack_describe, it may run during another call on the handle.
AOTPACK_API aotpack_status aotpack_tokenize(const aotpack_model *model,
                                            const aotpack_prompt *prompt, int32_t *token_ids,
                                            size_t capacity, size_t *count, aotpack_error *error);

// Continues the prompt, which is the whole conversation so far. What it shares with the last
// prompt and answer, pictures included, is not computed again. `sampling` may be NULL.
AOTPACK_API aotpack_status aotpack_generate(aotpack_model *model, const aotpack_prompt *prompt,
                                            const aotpack_sampling *sampling,
                                            aotpack_callback *callback, void *context,
                                            aotpack_error *error);

// Writes embedding_width floats. `capacity` is how many there is room for.
AOTPACK_API aotpack_status aotpack_embed(aotpack_model *model, const aotpack_prompt *prompt,
                                         float *embedding, size_t capacity, aotpack_error *error);

// The same for `count` prompts, one embedding after another. An encoder runs several in each step.
// Here and in the next two, an error names the input at fault, and no result is then to be used.
AOTPACK_API aotpack_status aotpack_embed_batch(aotpack_model *model, const aotpack_prompt *prompts,
                                               size_t count, float *embeddings, size_t capacity,
                                               aotpack_error *error);

// Writes label_count scores for each prompt, in the order of `labels`, after the model's softmax or
// sigmoid if it has one.
AOTPACK_API aotpack_status aotpack_classify(aotpack_model *model, const aotpack_prompt *prompts,
                                            size_t count, float *scores, size_t capacity,
                                            aotpack_error *error);

// Writes one score for each document: a reranker's, or an embedder's cosine.
AOTPACK_API aotpack_status aotpack_score(aotpack_model *model, const char *query,
                                         const char *const *documents, size_t count, float *scores,
                                         aotpack_error *error);

// Forgets the conversation, and gives its memory back.
AOTPACK_API aotpack_status aotpack_reset(aotpack_model *model, aotpack_error *error);

// Ends the handle's threads and frees all that it holds. No call on it may be running.
// `model` may be NULL.
AOTPACK_API void aotpack_close(aotpack_model *model);

#ifdef __cplusplus
}
#endif

#endif
