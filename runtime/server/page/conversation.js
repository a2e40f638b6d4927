// The exchanges so far, and the one under way. An exchange is plain data, so that it can be stored:
// its task and question, the `facts` of the package that answered, and the answer so far.

import { allChecksPass, attached, restoreAttachments, setAttached } from "./attachments.js";
import { clearBanners, showError, showNotice } from "./banners.js";
import { $ } from "./dom.js";
import { ExchangeView } from "./exchange_view.js";
import { Generation } from "./generation.js";
import { askPackage, chosen } from "./packages.js";
import { dropPicture, loadPictures } from "./picture_store.js";
import { takesPictures } from "./pictures.js";
import { Pooling } from "./pooling.js";
import { recall, remember } from "./tab_storage.js";
import { TASKS, tasksOf } from "./tasks.js";

const RELOADED = "Broken off: the page was reloaded.";

let exchanges = recall("exchanges") ?? [];
let underWay = null; // its AbortController

export async function restoreConversation() {
  await loadPictures([...attached, ...exchanges.flatMap(({ question }) => question.pictures)]);
  restoreAttachments();
  const last = exchanges.at(-1);
  if (last?.isOpen) {
    Object.assign(last, { isOpen: false, warning: RELOADED });
    if (!hasAnswer(last)) takeBack(last);
  }
  for (const exchange of exchanges) new ExchangeView(exchange);
  $("turns").scrollTop = $("turns").scrollHeight;
  save();
  // Or the browser would cut the stream itself, which looks like a dead server.
  addEventListener("beforeunload", () => stop(RELOADED));
  addEventListener("pagehide", save);
}

export async function send() {
  if (!chosen || underWay) return;
  const { signal } = (underWay = new AbortController());
  showButtons();
  clearBanners();
  try {
    const stopped = new Promise((resolve) => (signal.onabort = () => resolve(false)));
    if (await Promise.race([allChecksPass(), stopped])) await sendDraft(signal);
  } catch (error) {
    showError(error);
  }
  underWay = null;
  showButtons();
}

export function stop(why = "Stopped before the end.") {
  underWay?.abort(new DOMException(why, "AbortError"));
}

export function clearConversation() {
  if (underWay) return;
  const stillAttached = new Set(attached.map(({ id }) => id));
  for (const picture of exchanges.flatMap(({ question }) => question.pictures)) {
    if (!stillAttached.has(picture.id)) dropPicture(picture);
  }
  exchanges = [];
  $("turns").replaceChildren();
  clearBanners();
  save();
}

// Each button keeps its place, so the second half of a double click never meets another. None is
// ever `disabled`, which would drop the focus.
export function showButtons() {
  $("send").ariaDisabled = Boolean(underWay || !chosen);
  $("clear").ariaDisabled = Boolean(underWay);
  $("stop").ariaDisabled = !underWay;
}

async function sendDraft(signal) {
  const task = $("task").value;
  const question = { text: $("message").value, query: $("query").value, pictures: attached };
  if (!question.text.trim() && !attached.length) return;
  const exchange = { task, question, reasoning: "", text: "", isOpen: true };
  const { generates } = TASKS[task];
  const job = generates ? new Generation(exchange, exchanges) : new Pooling(exchange);
  exchanges.push(exchange);
  save();
  // Texts to pool stay in the box, to be changed and tried again.
  if (generates) setDraft("", []);
  const view = new ExchangeView(exchange);
  $("turns").scrollTop = $("turns").scrollHeight;
  const clock = setInterval(() => view.drawSoon(), 250);
  try {
    const ask = (facts) => job.ask(ableTo(exchange, facts), signal);
    const { facts, response } = await askPackage(ask, signal);
    exchange.facts = facts;
    await job.read(response, () => view.drawSoon());
  } catch (error) {
    exchange.warning = signal.aborted ? signal.reason.message : `Broken off: ${error.message}`;
    if (!hasAnswer(exchange)) {
      view.remove();
      takeBack(exchange);
      if (signal.aborted) showNotice("Stopped before any answer came.");
      else showError(error);
    }
  }
  clearInterval(clock);
  exchange.isOpen = false;
  view.draw();
  save();
}

// The package may be another by now than the one that the question was written for.
function ableTo({ task, question }, facts) {
  if (!tasksOf(facts).includes(task)) {
    throw new Error(`Nothing was sent, since ${facts.name} cannot ${task}.`);
  }
  if (question.pictures.length && !takesPictures(facts)) {
    throw new Error(`${facts.name} takes no images. Remove them, or choose another model.`);
  }
  return facts;
}

function hasAnswer({ text, reasoning }) {
  return Boolean(text || reasoning);
}

// The question goes back to where it can be mended, before anything typed since.
function takeBack(exchange) {
  const { text, pictures } = exchange.question;
  exchanges = exchanges.filter((other) => other !== exchange);
  if (!TASKS[exchange.task].generates) return;
  setDraft([text, $("message").value].filter(Boolean).join("\n"), [...pictures, ...attached]);
}

function setDraft(text, pictures) {
  $("message").value = text;
  remember("message", text);
  setAttached(pictures);
}

function save() {
  remember("exchanges", exchanges);
}
