// Asks for embeddings, classes or a ranking, and puts them in the exchange as a table.

import { counted } from "./dom.js";
import { partOf } from "./pictures.js";
import { jsonOf, request } from "./server.js";

const SHOWN_VALUES = 4;
const SHOWN_CLASSES = 5;
const ROUTES = {
  embed: { path: "v1/embeddings", field: "input", table: embeddingTable },
  classify: { path: "classify", field: "input", table: classTable },
  score: { path: "v1/rerank", field: "documents", table: rankingTable },
};

export class Pooling {
  #exchange;
  #inputs; // each has the `value` to send, a `name` for the table, and a `place` for errors
  #milliseconds;

  constructor(exchange) {
    const { text, query, pictures } = exchange.question;
    if (exchange.task === "score" && !query.trim()) throw new Error("Give a query to rank by.");
    const lines = text.split("\n").map((line, index) => {
      return { value: line, name: line, place: `line ${index + 1}` };
    });
    const files = pictures.map((picture) => {
      return { value: { content: [partOf(picture)] }, name: picture.name, place: picture.name };
    });
    this.#exchange = exchange;
    this.#inputs = [...lines.filter(({ value }) => value.trim()), ...files];
  }

  async ask(facts, signal) {
    const { task, question } = this.#exchange;
    const { path, field } = ROUTES[task];
    const body = { model: facts.name, [field]: this.#inputs.map(({ value }) => value) };
    if (task === "score") body.query = question.query;
    const askedAt = performance.now();
    const response = await request(path, { body, signal }).catch((error) => {
      throw error.status === 400 ? new Error(this.#withPlaceNamed(error.message)) : error;
    });
    this.#milliseconds = Math.round(performance.now() - askedAt);
    return response;
  }

  async read(response) {
    const exchange = this.#exchange;
    const reply = await jsonOf(response);
    const names = this.#inputs.map(({ name }) => name);
    exchange.table = ROUTES[exchange.task].table(reply, names, exchange.facts);
    exchange.text = JSON.stringify(reply.results ?? reply.data);
    const parts = [counted(reply.usage.prompt_tokens, "token"), `${this.#milliseconds} ms`];
    if (exchange.task === "embed") parts.unshift(`${reply.data[0].embedding.length} dimensions`);
    exchange.speed = parts.join(" · ");
  }

  // The server counts inputs from 0, and never sees the blank lines.
  #withPlaceNamed(message) {
    return message
      .replace(/^(?:input|document) (\d+)/, (given, index) => this.#inputs[index]?.place ?? given)
      .replace(/^query 0/, "the query");
  }
}

function embeddingTable({ data }, names) {
  const rows = data.map(({ index, embedding }) => [
    names[index],
    cosine(data[0].embedding, embedding).toFixed(3),
    `${embedding.slice(0, SHOWN_VALUES).map((value) => value.toFixed(3)).join(", ")}, …`,
  ]);
  return [["Input", "Cosine with the first", "Embedding"], ...rows];
}

function classTable({ data }, names, { labels }) {
  const rows = data.map(({ index, probs }) => {
    const classes = probs.map((value, id) => ({ value, label: labels[id] ?? `class ${id}` }));
    const best = classes.sort((a, b) => b.value - a.value).slice(0, SHOWN_CLASSES);
    const scores = best.map(({ value, label }) => `${label} ${value.toFixed(3)}`);
    return [names[index], best[0].label, scores.join("\n")];
  });
  return [["Input", "Class", "Scores"], ...rows];
}

function rankingTable({ results }, names) {
  const rows = results.map((result) => [names[result.index], result.relevance_score.toFixed(4)]);
  return [["Document, best first", "Score"], ...rows];
}

function cosine(first, second) {
  const dot = (a, b) => a.reduce((sum, value, index) => sum + value * b[index], 0);
  return dot(first, second) / (Math.sqrt(dot(first, first) * dot(second, second)) || 1);
}
