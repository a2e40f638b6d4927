// Parses the blocks of the Markdown that models write. A line is read once for each level of
// nesting, and the levels are bounded, so the time is linear in the text's length.

import { parseInline } from "./markdown_inline.js";

const MAX_DEPTH = 10; // deeper quotes and lists stay text
const MAX_COLUMNS = 64; // a browser lays out every row against every column
const MAX_ROWS = 1000; // of a list or a table, which is parsed and laid out again as it grows
const FENCE = /^(`{3,})([^`]*)$|^(~{3,})(.*)$/s;
const HEADING = /^(#{1,6})[ \t](.*)/s;
const ITEM = /^(?:[-+*]|(\d{1,9})[.)])(?:[ \t]{1,4}|$)/;

// Each reader takes the lines and where to begin. It gives a node and where that ends, or nothing.
const READERS = [
  readIndentedCode,
  readFence,
  readHeading,
  readRule,
  readQuote,
  readList,
  readTable,
  readParagraph,
];

// Each node also has the number of its first `line`.
export function parseBlocks(lines, depth = 0) {
  const nodes = [];
  for (let line = 0; line < lines.length; ) {
    if (isBlank(lines[line])) {
      line++;
      continue;
    }
    let found;
    READERS.some((read) => (found = read(lines, line, depth)));
    nodes.push({ ...found.node, line });
    line = found.end;
  }
  return nodes;
}

function readFence(lines, start) {
  const match = FENCE.exec(lines[start].trim());
  if (!match) return null;
  const [fence, language] = match[1] ? match.slice(1, 3) : match.slice(3);
  const indent = indentOf(lines[start]);
  const closes = (line) =>
    line.trim().startsWith(fence) && /^(`+|~+)$/.test(line.trim()) && indentOf(line) < indent + 4;
  const end = endOfRun(lines, start + 1, (line) => !closes(line));
  const code = lines.slice(start + 1, end).map((line) => outdented(line, indent));
  return { node: codeBlock(code, language.trim()), end: end + 1 };
}

function readIndentedCode(lines, start, depth) {
  // In a list, deep indentation is more often a model's loose habit than code.
  if (depth || indentOf(lines[start]) < 4) return null;
  if (FENCE.test(lines[start].trim()) || beginsTable(lines, start)) return null;
  let end = endOfRun(lines, start, (line) => isBlank(line) || indentOf(line) >= 4);
  while (isBlank(lines[end - 1])) end--;
  return { node: codeBlock(lines.slice(start, end).map((line) => outdented(line, 4)), ""), end };
}

function codeBlock(lines, language) {
  const copy = { tag: "button", attributes: { class: "copy", "aria-label": "Copy the code" } };
  const caption = { tag: "figcaption", children: [{ tag: "span", children: [language] }, copy] };
  const code = { tag: "pre", children: [{ tag: "code", children: [lines.join("\n")] }] };
  return { tag: "figure", children: [caption, code] };
}

function readHeading(lines, start) {
  const match = HEADING.exec(lines[start].trim());
  if (!match) return null;
  const children = parseInline(match[2].replace(/ #{1,6}$/, "").trim());
  return { node: { tag: `h${match[1].length}`, children }, end: start + 1 };
}

function readRule(lines, start) {
  return isRule(lines[start]) ? { node: { tag: "hr" }, end: start + 1 } : null;
}

function readQuote(lines, start, depth) {
  if (depth >= MAX_DEPTH || !isQuoted(lines[start])) return null;
  const end = endOfRun(lines, start, isQuoted);
  const inner = lines.slice(start, end).map((line) => line.trimStart().replace(/^> ?/, ""));
  return { node: { tag: "blockquote", children: parseBlocks(inner, depth + 1) }, end };
}

function readList(lines, start, depth) {
  const first = itemMarker(lines[start]);
  if (depth >= MAX_DEPTH || !first) return null;
  const children = [];
  let end = start;
  while (end < lines.length && children.length < MAX_ROWS) {
    const marker = itemMarker(lines[end]);
    if (marker?.tag !== first.tag) break;
    const itemEnd = endOfRun(lines, end + 1, (line, index) => {
      if (isBlank(line) || indentOf(line) >= marker.indent + 2) return true;
      return !isBlank(lines[index - 1]) && !beginsBlock(lines, index);
    });
    const rest = lines.slice(end + 1, itemEnd).map((line) => outdented(line, marker.textIndent));
    children.push({ tag: "li", children: parseBlocks([marker.text].concat(rest), depth + 1) });
    end = itemEnd;
  }
  const attributes = first.tag === "ol" ? { start: first.number } : {};
  return { node: { tag: first.tag, attributes, children }, end };
}

function itemMarker(line) {
  const match = ITEM.exec(line.trimStart());
  if (!match || isRule(line)) return null;
  const indent = indentOf(line);
  return {
    tag: match[1] ? "ol" : "ul",
    number: Number(match[1]),
    indent,
    textIndent: indent + match[0].length,
    text: line.trimStart().slice(match[0].length),
  };
}

function readTable(lines, start) {
  if (!beginsTable(lines, start)) return null;
  const alignments = cellsOf(lines[start + 1]).map((cell) =>
    cell.endsWith(":") ? (cell.startsWith(":") ? "center" : "right") : "left",
  );
  const row = (line, tag) => ({
    tag: "tr",
    children: cellsOf(line).map((cell, column) => ({
      tag,
      attributes: { class: alignments[column] ?? "left" },
      children: parseInline(cell),
    })),
  });
  const isRow = (line, index) =>
    index < start + 2 + MAX_ROWS && line.includes("|") && cellsOf(line).length <= MAX_COLUMNS;
  const end = endOfRun(lines, start + 2, isRow);
  const rows = lines.slice(start + 2, end).map((line) => row(line, "td"));
  const head = { tag: "thead", children: [row(lines[start], "th")] };
  const body = { tag: "tbody", children: rows };
  return { node: { tag: "table", children: [head, body] }, end };
}

function beginsTable(lines, start) {
  if (!lines[start].includes("|") || !lines[start + 1]?.includes("|")) return false;
  const rules = cellsOf(lines[start + 1]);
  if (rules.length > MAX_COLUMNS || !rules.every((cell) => /^:?-+:?$/.test(cell))) return false;
  return rules.length === cellsOf(lines[start]).length;
}

function cellsOf(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function readParagraph(lines, start) {
  const underline = (line = "") => /^(={3,}|-{3,})$/.exec(line.trim())?.[0][0];
  const goesOn = (line, index) => !isBlank(line) && !underline(line) && !beginsBlock(lines, index);
  const end = endOfRun(lines, start + 1, goesOn);
  const trimmed = lines.slice(start, end).map((line) => line.trimEnd());
  const children = parseInline(trimmed.join("\n").trim());
  const tag = { "=": "h1", "-": "h2" }[underline(lines[end])];
  return { node: { tag: tag ?? "p", children }, end: tag ? end + 1 : end };
}

function beginsBlock(lines, index) {
  const line = lines[index].trim();
  const hasMark = FENCE.test(line) || HEADING.test(line) || ITEM.test(line);
  return hasMark || isRule(line) || isQuoted(line) || beginsTable(lines, index);
}

function endOfRun(lines, index, belongs) {
  while (index < lines.length && belongs(lines[index], index)) index++;
  return index;
}

function isBlank(line) {
  return !line.trim();
}

function isQuoted(line) {
  return line.trimStart().startsWith(">");
}

function isRule(line) {
  return /^[-*_\s]+$/.test(line) && /^(-{3,}|\*{3,}|_{3,})$/.test(line.replace(/\s/g, ""));
}

function indentOf(line) {
  return /^[ \t]*/.exec(line)[0].replaceAll("\t", "    ").length;
}

function outdented(line, columns) {
  let index = 0;
  for (; columns > 0 && (line[index] === " " || line[index] === "\t"); index++) {
    columns -= line[index] === "\t" ? 4 : 1;
  }
  return line.slice(index);
}
