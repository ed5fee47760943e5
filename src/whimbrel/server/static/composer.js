// The box in which a question is written, or an earlier one edited.

import { beingRead, previewOf } from "./attachments.js";
import { ask, stop } from "./chat.js";
import { emptyQuestion, isEmpty } from "./conversation.js";
import { button, byId, element, focusText, isTouchScreen, setText } from "./dom.js";
import { modelOf } from "./models.js";
import { changed, current, onRedraw, underWay } from "./state.js";

const MODALITY_WORDS = { image: "an image", audio: "audio", video: "video" };

const text = byId("text");
const written = () => current.edit ?? current.draft;
let shownFileIds = "";
let shownText = "";

async function send() {
  const conversation = current;
  await Promise.all(beingRead);
  const { edit, draft } = conversation;
  if (underWay.has(conversation) || !modelOf(conversation) || isEmpty(edit ?? draft)) return;
  const { text: words, files } = edit ?? draft;
  const question = { text: words.replace(/^\s*\n/, "").trimEnd(), files }; // an indented first line stays so
  if (edit) {
    conversation.edit = null;
    const { parent } = conversation.turns.find(({ id }) => id === edit.turn);
    ask(conversation, parent, question, { onRefusal: () => (conversation.edit = edit) });
  } else {
    conversation.draft = emptyQuestion();
    const onRefusal = () => (conversation.draft = joined(draft, conversation.draft));
    ask(conversation, conversation.last, question, { onRefusal });
  }
  focusText();
}

const joined = (first, second) => ({
  text: [first.text, second.text].filter(Boolean).join("\n\n"),
  files: [...first.files, ...second.files],
});

function itemOf(file) {
  const remove = () => {
    written().files = written().files.filter(({ id }) => id !== file.id);
    changed();
    focusText();
  };
  const thumbnail = file.kind === "image" ? previewOf(file) : "";
  return element("li", {}, thumbnail, element("span", {}, file.name), button("×", remove, { ariaLabel: `Remove ${file.name}` }));
}

function invitation(model) {
  const kinds = [...model.modalities.flatMap((kind) => MODALITY_WORDS[kind] ?? []), "a PDF", "a text file"];
  return `Drop, paste or attach ${new Intl.ListFormat("en", { type: "disjunction" }).format(kinds)} to ask about it.`;
}

function fitText() {
  text.style.height = "auto";
  text.style.height = `${text.scrollHeight}px`;
}

onRedraw(() => {
  const { text: words, files } = written();
  if (words !== shownText) {
    if (text.value !== words) text.value = words;
    shownText = words;
    fitText();
  }
  const fileIds = files.map(({ id }) => id).join();
  if (fileIds !== shownFileIds) byId("attachments").replaceChildren(...files.map(itemOf));
  shownFileIds = fileIds;
  const model = modelOf(current);
  setText(byId("invitation"), model ? invitation(model) : "");
  byId("editing").hidden = !current.edit;
  // Stop has a place of its own, so that the second click of a double-click on Send does nothing.
  byId("stop").hidden = !underWay.has(current);
  byId("send").disabled = underWay.has(current) || !model;
});

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
text.oninput = () => {
  written().text = text.value;
  changed();
};
text.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || isTouchScreen()) return;
  event.preventDefault();
  send();
};
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing && !document.querySelector("dialog[open]")) stop();
});
byId("stop").onclick = () => {
  stop();
  focusText();
};
byId("cancel-edit").onclick = () => {
  current.edit = null;
  changed();
  focusText();
};
addEventListener("resize", fitText);
