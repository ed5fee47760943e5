// The conversation.

import { hasAttachments, takeAttachments } from "./attachments.js";
import { button, byId, element, notify } from "./dom.js";
import { markdown } from "./markdown.js";
import { chatChunks } from "./server.js";
import { requestBody } from "./settings.js";

const [text, scroller] = [byId("text"), byId("scroller")];
let exchanges = [];
let underWay = null; // the AbortController of the answer that is being written

class Answer {
  reasoning = "";
  content = "";
  #isDue = false;
  #thought = element("div");
  #thinking = element("details", { hidden: true }, element("summary", {}, "Thinking"), this.#thought);
  #content = element("div", { className: "content" });
  #facts = element("span");
  #footer = element("footer", {}, this.#facts);
  view = element("article", { className: "answer", ariaBusy: "true" }, this.#thinking, this.#content, this.#footer);

  constructor(retry) {
    // The clipboard exists only on localhost and over HTTPS.
    if (navigator.clipboard) this.#footer.append(button("Copy", () => navigator.clipboard.writeText(this.content)));
    this.#footer.append(button("Retry", retry, { className: "retry" }));
  }

  add(delta) {
    this.reasoning += delta.reasoning_content ?? "";
    this.content += delta.content ?? "";
    if (!this.#isDue) requestAnimationFrame(() => this.#draw());
    this.#isDue = true;
  }

  end(facts, error) {
    this.#draw();
    keepingTheEndInSight(() => {
      if (error) this.#footer.before(element("p", { className: "error", role: "alert" }, error.message));
      this.#facts.textContent = facts.join(" · ");
      this.view.ariaBusy = "false";
    });
  }

  #draw() {
    this.#isDue = false;
    keepingTheEndInSight(() => {
      this.#thinking.hidden = !this.reasoning;
      update(this.#thought, markdown(this.reasoning));
      update(this.#content, markdown(this.content));
    });
  }
}

/** Blocks that have not changed stay, and with them what the reader has selected. */
function update(parent, blocks) {
  const changed = blocks.findIndex((block, place) => !block.isEqualNode(parent.children[place] ?? null));
  const numKept = changed < 0 ? blocks.length : changed;
  while (parent.children.length > numKept) parent.lastChild.remove();
  parent.append(...blocks.slice(numKept));
}

function keepingTheEndInSight(change) {
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  change();
  if (wasAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

/** An exchange without an answer is left out: a question that the server refused would spoil every later one. */
async function messagesUpTo(last) {
  const messages = [];
  for (const exchange of exchanges.filter((each) => each === last || each.answer.content)) {
    const parts = await Promise.all(exchange.attachments.map((each) => each.part));
    const words = exchange.text ? [{ type: "text", text: exchange.text }] : [];
    messages.push({ role: "user", content: parts.length ? [...parts, ...words] : exchange.text });
    if (exchange !== last) messages.push({ role: "assistant", content: exchange.answer.content });
  }
  return messages;
}

function factsOf({ usage, timings }) {
  return [
    `${usage.completion_tokens} tokens`,
    ...(timings.predicted_per_second ? [`${timings.predicted_per_second.toFixed(1)} tok/s`] : []),
    `first after ${(timings.prompt_ms / 1000).toFixed(2)} s`,
    `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`,
  ];
}

async function answer(exchange) {
  exchange.answer?.view.remove();
  const reply = (exchange.answer = new Answer(() => underWay || answer(exchange)));
  byId("turns").append(reply.view);
  scroller.scrollTop = scroller.scrollHeight;
  setUnderWay(new AbortController());
  const { signal } = underWay;
  const facts = [];
  try {
    for await (const chunk of chatChunks(requestBody(await messagesUpTo(exchange)), signal)) {
      const [choice] = chunk.choices;
      if (choice) reply.add(choice.delta);
      if (choice?.finish_reason === "length") facts.push("Cut off at the token limit");
      if (chunk.usage) facts.push(...factsOf(chunk));
    }
    reply.end(facts);
  } catch (error) {
    reply.end(signal.aborted ? ["Stopped"] : [], signal.aborted ? null : error);
  }
  setUnderWay(null);
}

function setUnderWay(controller) {
  const losesFocus = document.activeElement.matches("body, #send, #stop");
  underWay = controller;
  byId("stop").hidden = !controller;
  byId("send").hidden = Boolean(controller);
  if (losesFocus && matchMedia("(pointer: fine)").matches) text.focus(); // on a phone that would raise the keyboard
}

function fitText() {
  text.style.height = "auto";
  text.style.height = `${text.scrollHeight}px`;
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (underWay || !(text.value.trim() || hasAttachments())) return;
  const exchange = { text: text.value.trim(), attachments: takeAttachments() };
  exchanges.push(exchange);
  const previews = exchange.attachments.map((each) => each.preview);
  byId("turns").append(element("article", { className: "user" }, ...previews, exchange.text));
  text.value = "";
  fitText();
  notify("");
  answer(exchange);
};
text.oninput = fitText;
text.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("send").click();
};
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !document.querySelector("dialog[open]")) underWay?.abort();
});
byId("stop").onclick = () => underWay?.abort();
byId("clear").onclick = () => {
  underWay?.abort();
  for (const { preview } of exchanges.flatMap((each) => each.attachments)) URL.revokeObjectURL(preview.src);
  exchanges = [];
  byId("turns").replaceChildren();
  text.focus();
};
