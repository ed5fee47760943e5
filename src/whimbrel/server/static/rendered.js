// A model's Markdown on screen. The server parses it (markdown.py), and sends a tree of elements.

import { copyButton, element, pause, setChildren } from "./dom.js";
import { server } from "./models.js";
import { post } from "./server.js";

const MATHML = "http://www.w3.org/1998/Math/MathML";
const HTML = "http://www.w3.org/1999/xhtml";
// Rendering takes its time from the model's cores, so a text that grows waits several times as long as it took.
const PAUSE_FACTOR = 6;
const [MIN_PAUSE_MS, MAX_PAUSE_MS] = [80, 1000];
const NUM_OPEN_BLOCKS = 2; // more text can change the last block, and join it to the one before

/** The renderer takes a moment to start, which then passes during the prefill. */
export const warmRenderer = () => post("page/markdown", "").catch(() => {});

export class Rendered {
  view = element("div", { className: "content" });
  #blocks = []; // each has its tree as `json`, its `node`, and the `line` at which it starts
  #wanted = { text: "", isFinal: true };
  #shown = this.#wanted;
  #renderedText = "";
  #failedWith = null; // the server's signature at a failure: another may succeed
  #working = null;

  /** The text may only grow. Resolves when the latest one is on screen. */
  async show(text, isFinal) {
    const mayWorkNow = this.#failedWith !== null && this.#failedWith !== server.signature;
    if (text !== this.#wanted.text || (text && isFinal !== this.#wanted.isFinal) || mayWorkNow) {
      this.#wanted = { text, isFinal };
      this.#failedWith = null;
      this.#working ??= this.#catchUp();
    }
    await this.#working;
  }

  async #catchUp() {
    do {
      const started = performance.now();
      const { text, isFinal } = (this.#shown = this.#wanted);
      await this.#render(text, isFinal).catch((error) => this.#showPlain(text, error));
      const wait = Math.min(PAUSE_FACTOR * (performance.now() - started), MAX_PAUSE_MS);
      if (!this.#wanted.isFinal) await pause(Math.max(wait, MIN_PAUSE_MS));
    } while (this.#shown !== this.#wanted);
    this.#working = null;
  }

  /** The blocks that can no longer change, and the text after them. */
  #split(text) {
    const kept = this.#blocks.slice(0, -NUM_OPEN_BLOCKS);
    const line = kept.length ? this.#blocks[kept.length].line : 0;
    return { kept, line, rest: text.split(/\r\n?|\n/).slice(line).join("\n") };
  }

  /** A final text goes whole, since a link may be defined far from its use. */
  async #render(text, isFinal) {
    const { kept, line, rest } = isFinal ? { kept: [], line: 0, rest: text } : this.#split(text);
    const reply = await post("page/markdown", rest);
    const fresh = reply.blocks.map((tree, at) => {
      const json = JSON.stringify(tree);
      const old = this.#blocks[kept.length + at];
      return { json, node: old?.json === json ? old.node : build(tree, HTML), line: line + reply.lines[at] };
    });
    this.#blocks = [...kept, ...fresh];
    this.#renderedText = text;
    setChildren(this.view, this.#blocks.map(({ node }) => node));
  }

  #showPlain(text, error) {
    this.#failedWith = server.signature;
    if (text === this.#renderedText) return;
    const { kept, rest } = this.#split(text);
    const remark = element("p", { className: "remark" }, `This is shown as plain text. ${error.message}`);
    setChildren(this.view, [...kept.map(({ node }) => node), element("p", { className: "plain" }, rest), remark]);
  }
}

function build(tree, namespace) {
  if (typeof tree === "string") return tree;
  const [tag, { style, ...attributes }, ...children] = tree;
  const made = document.createElementNS(tag === "math" ? MATHML : namespace, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  if (style) made.style.cssText = style; // the page's policy forbids the attribute
  for (const child of children) made.append(build(child, made.namespaceURI));
  if (attributes.href) Object.assign(made, { title: attributes.href, target: "_blank", rel: "noopener noreferrer" });
  if (tag === "pre") return codeBlock(made);
  if (tag === "table" || attributes.display === "block") return element("div", { className: "wide" }, made);
  return made;
}

function codeBlock(pre) {
  const language = pre.firstChild.className.replace(/^language-/, "");
  const copy = copyButton(() => pre.textContent.replace(/\n$/, ""), "Copy the code");
  pre.tabIndex = 0; // so that keys can scroll it
  return element("figure", { className: "code" }, element("figcaption", {}, element("span", {}, language), copy), pre);
}
