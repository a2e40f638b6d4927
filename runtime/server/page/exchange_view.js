// Shows one question and its answer.

import { copyWith } from "./copy.js";
import { $, add, counted, setText } from "./dom.js";
import { showByline } from "./facts.js";
import { MarkdownView } from "./markdown_view.js";
import { addPreview } from "./pictures.js";
import { TASKS } from "./tasks.js";

const FRAME_MS = 30;
const REST_PER_DRAW = 4; // the model may share the browser's cores, and Stop must stay quick
const FOLLOWING_PX = 80;

export class ExchangeView {
  #exchange;
  #element;
  #parts = {};
  #showText;
  #startedAt = performance.now();
  #nextDrawAt = 0;
  #timer = null;

  constructor(exchange) {
    this.#exchange = exchange;
    this.#element = add($("turns"), "article");
    addQuestion(add(this.#element, "div", "turn user"), exchange);
    this.#addAnswer(add(this.#element, "div", "turn assistant"));
    this.draw();
  }

  remove() {
    clearTimeout(this.#timer);
    this.#element.remove();
  }

  drawSoon() {
    this.#timer ??= setTimeout(() => this.draw(), this.#nextDrawAt - performance.now());
  }

  draw() {
    clearTimeout(this.#timer);
    this.#timer = null;
    const began = performance.now();
    const log = $("turns");
    const isFollowing = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOWING_PX;
    this.#showAnswer();
    if (isFollowing) log.scrollTop = log.scrollHeight;
    const now = performance.now();
    this.#nextDrawAt = now + Math.max(FRAME_MS, REST_PER_DRAW * (now - began));
  }

  #addAnswer(answer) {
    const byline = add(answer, "details", "byline");
    const thinking = Object.assign(add(answer, "details", "thinking"), { open: true });
    add(thinking, "summary", "", "Reasoning");
    const reasoning = add(thinking, "div", "reasoning").appendChild(new Text());
    const text = add(answer, "div", "text");
    const working = add(answer, "p", "working");
    const warning = add(answer, "p", "warning");
    const footer = add(answer, "footer");
    const speed = add(footer, "span", "speed");
    const copy = Object.assign(add(footer, "button", "copy"), { hidden: true });
    const { task } = this.#exchange;
    copy.ariaLabel = copy.title = TASKS[task].generates ? "Copy the answer" : "Copy as JSON";
    copy.onclick = () => copyWith(copy, this.#exchange.text);
    text.onclick = ({ target }) => {
      if (!target.matches("figure .copy")) return;
      copyWith(target, target.closest("figure").querySelector("pre").textContent);
    };
    this.#parts = { answer, byline, thinking, reasoning, working, warning, speed, copy };
    this.#showText = textShower(text, task);
  }

  #showAnswer() {
    const { answer, byline, thinking, reasoning, working, warning, speed, copy } = this.#parts;
    const exchange = this.#exchange;
    const isEmpty = !exchange.text && !exchange.reasoning;
    answer.ariaBusy = exchange.isOpen;
    byline.hidden = !exchange.facts;
    if (exchange.facts && !byline.firstChild) showByline(byline, exchange.facts);
    thinking.hidden = !exchange.reasoning;
    if (exchange.text && copy.hidden) thinking.open = false; // as the answer begins
    copy.hidden = !exchange.text;
    setText(reasoning, exchange.reasoning);
    this.#showText(exchange);
    working.textContent = exchange.isOpen && isEmpty ? this.#waitingText() : "";
    warning.textContent = exchange.warning ?? "";
    if (!exchange.isOpen && !exchange.text) warning.textContent ||= "The model gave no answer.";
    speed.textContent = exchange.speed ?? "";
  }

  #waitingText() {
    const { length } = this.#exchange.question.pictures;
    const work = length ? `Reading ${counted(length, "picture")}…` : "Working…";
    const seconds = Math.floor((performance.now() - this.#startedAt) / 1000);
    return seconds ? `${work} ${seconds} s` : work;
  }
}

function addQuestion(parent, { task, question }) {
  for (const picture of question.pictures) addPreview(parent, picture);
  // The table of results has each input, so here they would be shown twice.
  const { generates, action } = TASKS[task];
  const summary = task === "score" ? `${action} by: ${question.query}` : action;
  add(parent, "div", "text", generates ? question.text : summary);
}

function textShower(element, task) {
  if (task === "chat") {
    const markdown = new MarkdownView(element);
    return ({ text }) => markdown.show(text);
  }
  if (task === "complete") {
    const plain = element.appendChild(new Text());
    return ({ text }) => setText(plain, text);
  }
  return ({ table }) => table && !element.firstChild && addTable(element, table);
}

function addTable(parent, [head, ...rows]) {
  const table = add(parent, "table", "results");
  const headRow = add(add(table, "thead"), "tr");
  for (const cell of head) add(headRow, "th", "", cell);
  const body = add(table, "tbody");
  for (const cells of rows) {
    const row = add(body, "tr");
    for (const cell of cells) add(row, "td", "", cell);
  }
}
