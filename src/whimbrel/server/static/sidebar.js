// The list of conversations, and the dialog that renames, exports or deletes one.

import { isBlank, messagesOf, shownTurns, titleOf } from "./conversation.js";
import { button, byId, element, focusText, notify, setChildren, setText } from "./dom.js";
import { changed, conversations, current, onRedraw, open, remove } from "./state.js";
import { VERSION } from "./store.js";

const dialog = byId("manage");
const { title: titleField } = dialog.querySelector("form").elements;
const items = new WeakMap(); // by conversation
let managed = null;

/** On a wide screen it is always shown. */
function showList(isShown) {
  document.body.classList.toggle("listing", isShown);
  byId("toggle-list").ariaExpanded = String(isShown);
}

function go(conversation) {
  notify("");
  showList(false);
  location.hash = "#chat";
  open(conversation);
  focusText();
}

function itemOf(conversation) {
  if (!items.has(conversation)) {
    const opener = button("", () => go(conversation), { className: "open" });
    items.set(conversation, element("li", {}, opener, button("⋯", () => manage(conversation), { className: "manage" })));
  }
  const [opener, manager] = items.get(conversation).children;
  const title = titleOf(conversation);
  setText(opener, title);
  opener.ariaCurrent = conversation === current ? "true" : null;
  manager.ariaLabel = `Rename, export or delete ${title}`;
  return items.get(conversation);
}

function manage(conversation) {
  managed = conversation;
  titleField.value = titleOf(conversation);
  byId("confirm").hidden = true;
  dialog.showModal();
}

function rename() {
  if (titleField.value.trim() === titleOf(managed)) return;
  managed.title = titleField.value.trim();
  changed(managed);
}

function asMarkdown(conversation) {
  const system = conversation.settings.system?.trim();
  const blocks = [`# ${titleOf(conversation)}`, ...(system ? ["## System", system] : [])];
  for (const { question, answer } of shownTurns(conversation)) {
    blocks.push("## You", ...question.files.map(({ name }) => `Attached: ${name}`), question.text);
    if (answer.content) blocks.push(`## ${answer.model}`, answer.content);
  }
  return `${blocks.filter(Boolean).join("\n\n")}\n`;
}

async function asJson(conversation) {
  const { model, settings } = conversation;
  const { messages } = await messagesOf(conversation);
  return JSON.stringify({ version: VERSION, title: titleOf(conversation), model, settings, messages }, null, 2);
}

async function download(ending, contentOf) {
  try {
    const href = URL.createObjectURL(new Blob([await contentOf(managed)], { type: "application/octet-stream" }));
    element("a", { href, download: `${titleOf(managed)}.${ending}` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  } catch (error) {
    dialog.close();
    notify(error.message);
  }
}

onRedraw(() => {
  const listed = [...conversations].filter((conversation) => !isBlank(conversation));
  listed.sort((first, second) => second.updated - first.updated);
  setChildren(byId("conversations"), listed.map(itemOf));
});

byId("toggle-list").onclick = () => showList(!document.body.classList.contains("listing"));
byId("new").onclick = () => go(isBlank(current) ? current : undefined);
titleField.onchange = dialog.onclose = rename;
byId("export-markdown").onclick = () => download("md", asMarkdown);
byId("export-json").onclick = () => download("json", asJson);
byId("delete").onclick = () => (byId("confirm").hidden = false);
byId("delete-for-good").onclick = () => {
  remove(managed);
  dialog.close();
};
