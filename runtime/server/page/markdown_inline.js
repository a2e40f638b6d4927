// Parses the Markdown within a line or a paragraph, in time linear in its length.
// A node is a string, or { tag, children, attributes }. No tag or attribute comes from the text.

const TOKEN = new RegExp(
  [
    // Brackets keep their backslash, since models put LaTeX between \( and \).
    /\\(?<escaped>[!-'*-/:-@^-`{-~\\])/,
    /(?<ticks>`+)/,
    /(?<marks>\*+|_+|~+)/,
    /!?\[(?<label>[^[\]\n]{0,500})\]\((?<address>(?:[^\s()]|\([^\s()]{0,200}\)){1,500})\)/,
    /https?:\/\/[^\s*`<>()[\]]+/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);
const MAX_OPEN_MARKS = 16; // which bounds both the search for a partner and the tree's depth

export function parseInline(text) {
  const nodes = [];
  const open = [];
  const nextTicks = partnersOfTicks(text);
  const tokens = new RegExp(TOKEN);
  let position = 0;
  for (let match; (match = tokens.exec(text)); position = tokens.lastIndex) {
    const { escaped, ticks, marks, label, address } = match.groups;
    nodes.push(text.slice(position, match.index));
    if (ticks && nextTicks.has(match.index)) {
      const end = nextTicks.get(match.index);
      nodes.push(codeSpan(text.slice(tokens.lastIndex, end)));
      tokens.lastIndex = end + ticks.length;
    } else if (marks) {
      addMarks(nodes, open, marks, text[match.index - 1], text[tokens.lastIndex]);
    } else if (address) {
      nodes.push(linkAsText(label, address));
    } else {
      nodes.push(escaped ?? match[0]);
    }
  }
  nodes.push(text.slice(position));
  return withTextsJoined(nodes);
}

// From where each run of backticks begins, to where the next of the same length does.
function partnersOfTicks(text) {
  const partners = new Map();
  const latest = new Map();
  for (const { 0: run, index } of text.matchAll(/`+/g)) {
    if (latest.has(run.length)) partners.set(latest.get(run.length), index);
    latest.set(run.length, index);
  }
  return partners;
}

function codeSpan(code) {
  const isPadded = code.startsWith(" ") && code.endsWith(" ") && code.trim();
  return { tag: "code", children: [isPadded ? code.slice(1, -1) : code] };
}

// A browser may contact a link's host before any click, so the address is only shown.
function linkAsText(label, address) {
  if (!label || label === address) return address;
  const shown = { tag: "span", attributes: { class: "address" }, children: [` (${address})`] };
  return { tag: "span", children: [...parseInline(label), shown] };
}

function addMarks(nodes, open, marks, before = " ", after = " ") {
  const { canOpen, canClose } = roleOf(marks, before, after);
  while (canClose && marks) {
    const depth = open.findLastIndex((index) => nodes[index][0] === marks[0]);
    if (depth < 0) break;
    const index = open[depth];
    const count = Math.min(2, marks.length, nodes[index].length);
    const tag = marks[0] === "~" ? "del" : count === 2 ? "strong" : "em";
    const children = withTextsJoined(nodes.splice(index + 1));
    nodes.push({ tag, children });
    nodes[index] = nodes[index].slice(count);
    marks = marks.slice(count);
    open.length = nodes[index] ? depth + 1 : depth;
  }
  if (canOpen && marks && open.push(nodes.length) > MAX_OPEN_MARKS) open.shift();
  nodes.push(marks);
}

// Stricter than CommonMark, so that 2*3*4, x**2 and __init__ lose no characters.
function roleOf(marks, before, after) {
  const isInWord = /[a-z\d]/i.test(before) && /[a-z\d]/i.test(after);
  if (isInWord || !/^(\*{1,3}|_|~~)$/.test(marks)) return {};
  const word = marks === "_" ? /[\p{L}\p{N}]/u : /[a-z\d]/i;
  return {
    canOpen: !/\s/.test(after) && !word.test(before),
    canClose: !/\s/.test(before) && !word.test(after),
  };
}

function withTextsJoined(nodes) {
  const joined = [];
  for (const node of nodes) {
    if (typeof node === "string" && typeof joined.at(-1) === "string") {
      joined[joined.length - 1] += node;
    } else if (node) {
      joined.push(node);
    }
  }
  return joined;
}
