// Asks for a chat's answer or a text's continuation, and streams it into the exchange.

import { $, counted } from "./dom.js";
import { namingPicture, partOf, takesPictures } from "./pictures.js";
import { chunksOf, request } from "./server.js";

export class Generation {
  #exchange;
  #turns;
  #settings;
  #askedAt;
  #first;

  constructor(exchange, earlier) {
    this.#exchange = exchange;
    const isChat = ({ task }) => task === "chat";
    this.#turns = isChat(exchange) ? [...earlier.filter(isChat), exchange] : [exchange];
    this.#settings = { temperature: setting("temperature"), max_tokens: setting("max-tokens") };
  }

  async ask(facts, signal) {
    if (!takesPictures(facts) && this.#turns.some(({ question }) => question.pictures.length)) {
      throw new Error(`This chat has pictures, and ${facts.name} takes none. Start a new chat.`);
    }
    const isChat = this.#exchange.task === "chat";
    const body = {
      model: facts.name,
      ...(isChat ? { messages: this.#messages() } : { prompt: this.#exchange.question.text }),
      ...this.#settings,
      stream: true,
      stream_options: { include_usage: true, continuous_usage_stats: true },
    };
    this.#askedAt = performance.now();
    const path = isChat ? "v1/chat/completions" : "v1/completions";
    return request(path, { body, signal }).catch((error) => {
      throw this.#explained(error, facts);
    });
  }

  async read(response, onProgress) {
    const exchange = this.#exchange;
    for await (const { choices, usage } of chunksOf(response)) {
      const [choice] = choices;
      if (!choice) continue;
      exchange.reasoning += choice.delta?.reasoning ?? "";
      exchange.text += choice.delta?.content ?? choice.text ?? "";
      exchange.speed = this.#speed(usage.completion_tokens);
      if (choice.finish_reason === "length") exchange.warning = this.#whyCutOff(usage);
      onProgress();
    }
  }

  #messages() {
    const turns = this.#turns.flatMap(({ question: { text, pictures }, text: answer }) => [
      {
        role: "user",
        content: pictures.length ? [...pictures.map(partOf), { type: "text", text }] : text,
      },
      { role: "assistant", content: answer },
    ]);
    return turns.slice(0, -1);
  }

  #explained(error, facts) {
    if (error.code === "context_length_exceeded" && this.#turns.length > 1) {
      return new Error(
        `The chat and this message do not fit in the context of ${facts.max_model_len} tokens. ` +
          "Start a new chat, which keeps the message.",
      );
    }
    const [, message, part] = /^messages\[(\d+)\]\.content\[(\d+)\]/.exec(error.param) ?? [];
    const picture = this.#turns[message / 2]?.question.pictures[part];
    return picture ? namingPicture(error, picture.name) : error;
  }

  #whyCutOff({ total_tokens, completion_tokens }) {
    const context = this.#exchange.facts.max_model_len;
    if (total_tokens < context && completion_tokens === this.#settings.max_tokens) {
      return `Cut off at ${counted(completion_tokens, "token")}. Raise Max tokens in Settings.`;
    }
    const advice = this.#exchange.task === "chat" ? " Start a new chat." : "";
    return `Cut off: the context of ${context} tokens is full.${advice}`;
  }

  // The first token's wait is counted apart.
  #speed(tokens) {
    const now = performance.now();
    const first = (this.#first ??= { tokens, at: now });
    const wait = Math.round(first.at - this.#askedAt);
    const parts = [counted(tokens, "token"), `first after ${wait} ms`];
    if (tokens > first.tokens && now > first.at) {
      parts.push(`${((1000 * (tokens - first.tokens)) / (now - first.at)).toFixed(1)} tokens/s`);
    }
    return parts.join(" · ");
  }
}

function setting(id) {
  const field = $(id);
  if (field.validity.valid) return field.value === "" ? null : Number(field.value);
  throw new Error(`${field.labels[0].textContent.trim()}: ${field.validationMessage}`);
}
