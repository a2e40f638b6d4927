// The text that stands for a prompt's pictures and clips.
#pragma once

#include "prompt/prompt_text.h"
#include "vision/media.h"

// Appends `text` to `expanded`, with each placeholder replaced. It fails unless they match the
// media one for one.
aotpack_status expand_placeholders(const Vision *vision, const Media *media, const PromptText *text,
                                   PromptText *expanded, aotpack_error *error);
