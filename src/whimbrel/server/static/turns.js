// The turns of the open conversation, on screen.

import { previewOf } from "./attachments.js";
import { ask } from "./chat.js";
import { childrenOf, chooseTurn, shownTurns } from "./conversation.js";
import { button, byId, copyButton, element, setChildren, setText } from "./dom.js";
import { modelOf, server } from "./models.js";
import { Rendered } from "./rendered.js";
import { changed, current, onRedraw, redraw, underWay } from "./state.js";

const scroller = byId("scroller");
const views = new Map(); // by turn id
let drawn = { conversation: null, work: null };
let isFollowing = true; // whether the end is kept in sight
let lastScrollTop = 0;

class TurnView {
  #turn;
  #isWriting = false;
  #thought = new Rendered();
  #content = new Rendered();
  #thinking = element("details", { ontoggle: redraw }, element("summary", {}, "Thinking"), this.#thought.view);
  #bar = element("progress", { ariaLabel: "Progress" });
  #waitText = element("span");
  #waiting = element("p", { className: "waiting" }, this.#bar, this.#waitText);
  #error = element("p", { className: "error", role: "alert" });
  #facts = element("span", { className: "facts" });
  #count = element("span");
  #earlier = button("‹", () => this.#showVersion(-1), { ariaLabel: "Earlier version" });
  #later = button("›", () => this.#showVersion(1), { ariaLabel: "Later version" });
  #versions = element("span", { className: "versions" }, this.#earlier, this.#count, this.#later);
  #copy = copyButton(() => this.#turn.answer.content, "Copy the answer");
  #retry = button("Retry", () => this.#askAgain(), { className: "retry" });
  #edit = button("Edit", () => this.#startEdit(), { className: "edit", ariaLabel: "Edit the question" });
  #footer = element("footer", {}, this.#versions, this.#copy, this.#retry, this.#facts);
  #answer = element("article", { className: "answer", ariaBusy: "true" });

  constructor(turn) {
    const { files, text } = turn.question;
    const question = element("article", { className: "user" }, ...files.map(previewOf), text);
    this.#answer.append(this.#thinking, this.#waiting, this.#content.view, this.#error, this.#footer);
    this.view = element("section", {}, element("div", { className: "question" }, this.#edit, question), this.#answer);
  }

  update(turn, work, isLast) {
    this.#turn = turn;
    this.#isWriting = work?.turn === turn;
    this.#drawAnswer(turn.answer);
    this.#drawWait(turn.answer, work?.progress);
    this.#drawControls(Boolean(work || current.edit), isLast);
    this.view.classList.toggle("edited", current.edit?.turn === turn.id);
  }

  #drawAnswer({ model, content, reasoning, facts, error, isEnded }) {
    const isFinal = !this.#isWriting;
    this.#thinking.hidden = !reasoning;
    if (this.#thinking.open) this.#thought.show(reasoning, isFinal);
    this.#content.show(content, isFinal).then(() => (this.#answer.ariaBusy = String(this.#isWriting)));
    setText(this.#error, error);
    this.#error.hidden = !error;
    this.#footer.hidden = this.#isWriting;
    this.#copy.hidden = !content;
    const author = model === modelOf(current)?.id ? [] : [model];
    setText(this.#facts, [...(isEnded ? facts : ["Unfinished"]), ...author].join(" · "));
  }

  #drawWait({ model, content, reasoning }, progress) {
    this.#waiting.hidden = !this.#isWriting || Boolean(content || reasoning);
    if (this.#waiting.hidden) return;
    this.#bar.hidden = !progress;
    if (progress) {
      const { processed, total } = progress;
      Object.assign(this.#bar, { max: total, value: processed });
      setText(this.#waitText, `Reading: ${processed.toLocaleString()} of ${total.toLocaleString()} tokens`);
    } else {
      const isLoaded = server.models.find(({ id }) => id === model)?.state !== "loading";
      setText(this.#waitText, isLoaded ? "…" : `Loading ${model}…`);
    }
  }

  #drawControls(isBusy, isLast) {
    const versions = childrenOf(current, this.#turn.parent);
    const place = versions.indexOf(this.#turn);
    setText(this.#count, `${place + 1} / ${versions.length}`);
    this.#versions.hidden = versions.length < 2;
    this.#earlier.disabled = isBusy || place === 0;
    this.#later.disabled = isBusy || place === versions.length - 1;
    this.#edit.disabled = isBusy;
    this.#retry.hidden = isBusy || !isLast;
  }

  #showVersion(step) {
    const versions = childrenOf(current, this.#turn.parent);
    const chosen = versions[versions.indexOf(this.#turn) + step];
    chooseTurn(current, chosen);
    changed();
    views.get(chosen.id).view.querySelector(".versions button:enabled").focus();
  }

  #askAgain() {
    ask(current, this.#turn.parent, this.#turn.question, { isRetry: true });
  }

  #startEdit() {
    current.edit = { turn: this.#turn.id, ...structuredClone(this.#turn.question) };
    changed();
    byId("text").focus();
  }
}

onRedraw(() => {
  const work = underWay.get(current);
  if (current !== drawn.conversation) views.clear();
  if (current !== drawn.conversation || (work && work !== drawn.work)) isFollowing = true;
  drawn = { conversation: current, work };
  const turns = shownTurns(current);
  for (const turn of turns) {
    if (!views.has(turn.id)) views.set(turn.id, new TurnView(turn));
    views.get(turn.id).update(turn, work, turn === turns.at(-1));
  }
  setChildren(byId("turns"), turns.map((turn) => views.get(turn.id).view));
});

scroller.onscroll = () => {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  isFollowing = isAtEnd || (isFollowing && scroller.scrollTop >= lastScrollTop);
  lastScrollTop = scroller.scrollTop;
};
const sizes = new ResizeObserver(() => {
  if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
});
sizes.observe(byId("turns"));
sizes.observe(scroller);
