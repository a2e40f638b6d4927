// Every string from the user, the model or the package enters the page as a text node.

const $ = (id) => document.getElementById(id);

let facts; // of the package
let messages = [];
let images = []; // data: URLs, for the next message
let answering; // the AbortController of the answer under way

function add(parent, tag, className, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.className = className;
  element.textContent = text;
  return element;
}

function showError(error) {
  $("error").textContent = error?.message ?? "";
  $("error").hidden = !error;
}

async function request(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if ($("key").value) headers.Authorization = `Bearer ${$("key").value}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    $("unlock").hidden = false;
    throw new Error($("key").value ? "That API key is wrong." : "This server needs an API key.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the answer ended.");
    const events = (pending + value).split("\n\n");
    pending = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function showFacts(id, rows) {
  $(id).replaceChildren();
  for (const [name, value] of rows.filter(([, value]) => value != null)) {
    add($(id), "dt", "", name);
    add($(id), "dd", "", value);
  }
}

function showRoutes() {
  const routes = { embed: "/v1/embeddings", classify: "/classify", score: "/score, /v1/rerank" };
  const tasks = facts.tasks.map((task) => `${task} (POST ${routes[task]})`).join(" and ");
  add($("turns"), "div", "turn assistant", `This package cannot generate. Its tasks are ${tasks}.`);
  $("composer").hidden = true;
}

async function loadPackage() {
  facts = await (await request("package")).json();
  const { source, verification } = facts;
  const agreement = verification.top1_agreement;
  document.title = `${facts.name} · aotpack`;
  $("name").textContent = facts.name;
  showFacts("build", [
    ["Source", source.model],
    ["Revision", source.revision?.slice(0, 12)],
    ["Architecture", source.architecture],
    ["Tasks", facts.tasks.join(", ")],
    ["Weights", facts.weights],
    ["Target", `${facts.target} (${facts.device})`],
    ["Context", `${facts.max_model_len} tokens`],
    ["Built by", facts.producer],
  ]);
  showFacts("verification", [
    ["Result", verification.verified ? "verified" : "not verified"],
    ["Reference", verification.reference],
    ["Tokens", verification.tokens],
    ["KL divergence", verification.kl_divergence?.toPrecision(3)],
    ["Lowest cosine", verification.cosine?.toFixed(5)],
    ["Top-1 agreement", agreement == null ? null : `${(100 * agreement).toFixed(1)}%`],
    ...verification.variants.map(({ name, status, ran_on }) => [
      name,
      ran_on ? `${status} on ${ran_on}` : status,
    ]),
  ]);
  if (!facts.can_chat) $("message").placeholder = "Text to continue";
  $("attach").hidden = !facts.takes_images;
  $("unlock").hidden = true;
  $("send").disabled = false;
  showError(null);
  if (!facts.tasks.includes("generate")) showRoutes();
}

function showAttachments() {
  $("attachments").replaceChildren();
  images.forEach((src, index) => {
    const button = Object.assign(add($("attachments"), "button", ""), { type: "button" });
    Object.assign(add(button, "img", ""), { src, alt: "Remove this image" });
    button.title = "Remove this image";
    button.onclick = () => {
      images.splice(index, 1);
      showAttachments();
    };
  });
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

// Gives a function that shows the speed so far. The first token's wait is counted apart.
function speedometer(element) {
  const asked = performance.now();
  let first;
  return (tokens) => {
    const now = performance.now();
    first ??= { tokens, at: now };
    const parts = [`${tokens} tokens`, `first after ${Math.round(first.at - asked)} ms`];
    if (tokens > first.tokens && now > first.at) {
      parts.push(`${((1000 * (tokens - first.tokens)) / (now - first.at)).toFixed(1)} tokens/s`);
    }
    element.textContent = parts.join(" · ");
  };
}

async function streamAnswer(question, turn) {
  const [reasoning, text, speed] = ["reasoning", "text", "speed"].map((c) => add(turn, "div", c));
  const showSpeed = speedometer(speed);
  const number = (id) => ($(id).value === "" ? null : Number($(id).value));
  const body = JSON.stringify({
    ...(facts.can_chat ? { messages: [...messages, question] } : { prompt: question.content }),
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
  });
  const path = facts.can_chat ? "v1/chat/completions" : "v1/completions";
  const response = await request(path, { method: "POST", body, signal: answering.signal });
  const log = $("turns");
  for await (const { choices: [choice], usage } of chunksOf(response)) {
    if (!choice) continue;
    const isFollowing = log.scrollHeight - log.scrollTop - log.clientHeight < 80;
    if (choice.delta?.reasoning) reasoning.append(choice.delta.reasoning);
    text.append(choice.delta?.content ?? choice.text ?? "");
    showSpeed(usage.completion_tokens);
    if (choice.finish_reason === "length") speed.append(" · cut off at the token limit");
    if (isFollowing) log.scrollTop = log.scrollHeight;
  }
}

function setAnswering(controller) {
  answering = controller;
  $("send").hidden = $("clear").disabled = Boolean(controller);
  $("stop").hidden = !controller;
}

async function send() {
  const [text, sent] = [$("message").value, images];
  if (!facts || answering || !(text.trim() || sent.length)) return;
  const parts = sent.map((url) => ({ type: "image_url", image_url: { url } }));
  const content = sent.length ? [...parts, { type: "text", text }] : text;
  const question = { role: "user", content };
  const [asked, answer] = ["user", "assistant"].map((c) => add($("turns"), "div", `turn ${c}`));
  for (const src of sent) Object.assign(add(asked, "img", ""), { src, alt: "Attached image" });
  add(asked, "div", "text", text);
  $("turns").scrollTop = $("turns").scrollHeight;
  [$("message").value, images] = ["", []];
  showError(null);
  showAttachments();
  setAnswering(new AbortController());
  try {
    await streamAnswer(question, answer);
  } catch (error) {
    if (error.name !== "AbortError") showError(error);
  }
  setAnswering(null);
  if (answer.textContent) {
    const content = answer.querySelector(".text").textContent;
    messages.push(question, { role: "assistant", content });
  } else {
    // Nothing came, so the question goes back to where it can be mended.
    asked.remove();
    answer.remove();
    $("message").value = text + $("message").value;
    images.unshift(...sent);
    showAttachments();
  }
}

for (const [id, action] of [["composer", send], ["unlock", loadPackage]]) {
  $(id).onsubmit = (event) => {
    event.preventDefault();
    action().catch(showError);
  };
}
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("stop").onclick = () => answering.abort();
$("clear").onclick = () => {
  messages = [];
  $("turns").replaceChildren();
  showError(null);
};
$("attach").onclick = () => $("files").click();
$("files").onchange = async () => {
  await Promise.all([...$("files").files].map(dataUrl)).then((u) => images.push(...u), showError);
  $("files").value = "";
  showAttachments();
};

if (matchMedia("(max-width: 48rem)").matches) {
  for (const section of document.querySelectorAll("details")) section.open = false;
}
loadPackage().catch(showError);
