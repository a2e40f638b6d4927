// Shows Markdown as it grows.

import { setText } from "./dom.js";
import { parseBlocks } from "./markdown_blocks.js";

const OPEN_BLOCKS = 2; // an unfinished line may yet join the block before its own

export class MarkdownView {
  #root;
  #settledLength = 0; // of the text that is never parsed again
  #lastSettled = null;

  constructor(root) {
    this.#root = root;
    root.classList.add("markdown");
  }

  // Each text must begin with the one before it.
  show(text) {
    const lines = text.slice(this.#settledLength).split("\n");
    const blocks = parseBlocks(lines);
    const first = () => (this.#lastSettled ? this.#lastSettled.nextSibling : this.#root.firstChild);
    patchChildren(this.#root, blocks, first());
    if (blocks.length <= OPEN_BLOCKS) return;
    for (let count = blocks.length; count > OPEN_BLOCKS; count--) this.#lastSettled = first();
    for (const line of lines.slice(0, blocks.at(-OPEN_BLOCKS).line)) {
      this.#settledLength += line.length + 1;
    }
  }
}

// Elements are kept where they can be, so that a selection, a scroll or a click outlives a token.
function patchChildren(parent, nodes, next = parent.firstChild) {
  for (const node of nodes) {
    const isText = typeof node === "string";
    let shown = next;
    if (shown?.nodeName.toLowerCase() !== (isText ? "#text" : node.tag)) {
      shown = isText ? document.createTextNode("") : document.createElement(node.tag);
      if (next) next.replaceWith(shown);
      else parent.append(shown);
    }
    if (isText) setText(shown, node);
    else patchElement(shown, node);
    next = shown.nextSibling;
  }
  while (next) {
    const extra = next;
    next = next.nextSibling;
    extra.remove();
  }
}

function patchElement(shown, { attributes = {}, children = [] }) {
  if (!attributes.class) shown.removeAttribute("class");
  for (const [name, value] of Object.entries(attributes)) {
    if (shown.getAttribute(name) !== String(value)) shown.setAttribute(name, value);
  }
  patchChildren(shown, children);
}
