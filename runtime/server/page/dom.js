// Every string from the user, the model or the package enters the page as a text node.

export const $ = (id) => document.getElementById(id);

export function add(parent, tag, className = "", text = "") {
  const element = parent.appendChild(document.createElement(tag));
  if (className) element.className = className;
  element.textContent = text;
  return element;
}

// A browser takes minutes to lay out one letter under many thousand accents or joiners.
const LONG_CLUSTER = /[\p{M}\p{Cf}\p{Emoji_Modifier}]{32}(?=[\p{M}\p{Cf}\p{Emoji_Modifier}])/gu;

// Appending keeps a selection in the text that is there.
export function setText(textNode, given) {
  const text = given.replace(LONG_CLUSTER, "$& ");
  if (!text.startsWith(textNode.data)) textNode.data = text;
  else if (text.length > textNode.length) textNode.appendData(text.slice(textNode.length));
}

export function counted(count, noun) {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}
