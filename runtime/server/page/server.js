// Requests to the server, with every failure put in words.

import { $ } from "./dom.js";

export class Refusal extends Error {
  constructor(status, { message = `The server answered ${status}.`, code, param } = {}) {
    super(message);
    Object.assign(this, { status, code, param });
  }
}

export async function request(path, { body, signal } = {}) {
  const headers = new Headers({ "Content-Type": "application/json" });
  // A header holds bytes, and the server compares them with the key's UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode($("key").value));
  if (key) headers.set("Authorization", `Bearer ${key}`);
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, headers, body: JSON.stringify(body), signal }).catch(
    explained(`Cannot reach the server at ${location.host}. Is aotpack still running?`),
  );
  if (response.ok) return response;
  if (response.status === 401) {
    $("unlock").hidden = false;
    $("key").focus();
    const message = key ? "That API key is wrong." : "This server needs an API key.";
    throw new Refusal(401, { message });
  }
  throw new Refusal(response.status, (await response.json().catch(() => null))?.error);
}

const LOST = "The connection to the server was lost.";

export function jsonOf(response) {
  return response.json().catch(explained(LOST));
}

export async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { value, done } = await reader.read().catch(explained(LOST));
    if (done) throw new Error(LOST);
    const events = (pending + value).split("\n\n");
    pending = events.pop();
    for (const event of events.filter((event) => event.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function explained(message) {
  return (error) => {
    throw error.name === "AbortError" ? error : new Error(message);
  };
}
