// The Markdown that models write, as elements. HTML stays text, and an image becomes a link, so nothing is loaded.

import { element } from "./dom.js";

const MAX_DEPTH = 12; // of quotes and lists; what lies deeper is shown as it was written
const FENCE = /^(\s*)(`{3,}|~{3,})[^`]*$/;
const HEADING = /^ {0,3}(#{1,6})\s+(.*)/;
const RULE = /^ {0,3}([-*_])( *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[-:| ]+$/;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`{1,3})(?<code>[^`].*?)\k<ticks>/,
    /!?\[(?<label>[^[\]\n]*)\]\((?<target>(?:[^\s()]|\([^\s()]*\))+)(?: "[^"\n]*")?\)/,
    /(?<address>https?:\/\/[^\s<>"]*[^\s<>"'.,;:!?)*])/,
    /\*\*(?=\S)(?<strong>.*?\S)\*\*(?!\*)/,
    /~~(?=\S)(?<del>.*?\S)~~/,
    /(?<![\w*])(?<mark>[*_])(?![\s*_])(?<em>.*?[^\s*])\k<mark>(?![\w*])/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);

function blocks(lines, depth) {
  const made = [];
  let at = 0;
  const takeWhile = (isWanted) => {
    const start = at;
    while (at < lines.length && isWanted(lines[at])) at++;
    return lines.slice(start, at);
  };
  const isTable = () => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");
  const startsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((each) => each.test(line)) || isTable();

  while (at < lines.length) {
    const line = lines[at];
    let match;
    if (!line.trim()) {
      at++;
    } else if ((match = FENCE.exec(line))) {
      at++;
      const code = takeWhile((each) => !each.trim().startsWith(match[2])).map((each) => dedent(each, match[1].length));
      at++;
      made.push(element("pre", { tabIndex: 0 }, element("code", {}, code.join("\n"))));
    } else if ((match = HEADING.exec(line))) {
      made.push(element(`h${Math.min(match[1].length + 1, 6)}`, {}, ...inline(match[2])));
      at++;
    } else if (RULE.test(line)) {
      made.push(element("hr"));
      at++;
    } else if (QUOTE.test(line) && depth < MAX_DEPTH) {
      const quoted = takeWhile((each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, ""));
      made.push(element("blockquote", {}, ...blocks(quoted, depth + 1)));
    } else if ((match = ITEM.exec(line)) && depth < MAX_DEPTH) {
      const list = isNumbered(match) ? element("ol", { start: parseInt(match[2]) }) : element("ul");
      for (let item = match; item && isNumbered(item) === isNumbered(match); item = ITEM.exec(lines[at] ?? "")) {
        const first = lines[at++].slice(item[0].length);
        const rest = takeWhile((each) => !each.trim() || each.startsWith(`${item[1]}  `));
        list.append(element("li", {}, ...blocks([first, ...rest.map((each) => dedent(each, item[0].length))], depth + 1)));
      }
      made.push(list);
    } else if (isTable()) {
      at += 2;
      const rows = takeWhile((each) => each.includes("|")).map((each) => tableRow(each, "td"));
      made.push(element("div", { className: "table" }, element("table", {}, tableRow(line, "th"), ...rows)));
    } else {
      at++;
      const rest = takeWhile((each) => each.trim() && !startsBlock(each));
      made.push(element("p", {}, ...inline([line, ...rest].join("\n").trim())));
    }
  }
  return made;
}

const isNumbered = (item) => /\d/.test(item[2]);
const dedent = (line, width) => line.slice(Math.min(width, line.length - line.trimStart().length));

function tableRow(line, tag) {
  const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  return element("tr", {}, ...cells.map((cell) => element(tag, {}, ...inline(cell.trim()))));
}

function inline(text) {
  const made = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    made.push(text.slice(end, match.index), span(match[0], match.groups));
    end = match.index + match[0].length;
  }
  return [...made, text.slice(end)];
}

function span(whole, { escaped, code, label, target, address, ...styles }) {
  if (escaped) return escaped;
  if (code) return element("code", {}, code);
  const href = target ?? address;
  if (href) {
    const isSafe = /^(https?|mailto):/i.test(href);
    return isSafe ? element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label || href) : whole;
  }
  const tag = ["strong", "del", "em"].find((each) => styles[each]);
  return element(tag, {}, ...inline(styles[tag]));
}
