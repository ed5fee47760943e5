// A conversation, as plain data.
//
// A turn is a question {text, files} with its answer. Editing or retrying one adds another with the same parent, so no
// turn is ever overwritten. The turns from the first to `last` are those on screen, and those that are sent.

import { blobOf, newId, VERSION } from "./store.js";

const TITLE_LENGTH = 60;

export const emptyQuestion = () => ({ text: "", files: [] });
export const isEmpty = (question) => !question.text.trim() && !question.files.length;

export const newConversation = (model, settings) => ({
  version: VERSION,
  id: newId(),
  revision: null,
  title: "",
  updated: Date.now(),
  model,
  settings,
  turns: [],
  last: null,
  draft: emptyQuestion(),
  edit: null, // a question with `turn`, the id of the one that it is to replace
});

export const isBlank = ({ title, turns, draft }) => !title && !turns.length && isEmpty(draft);

export function titleOf({ title, turns, draft }) {
  const { text, files } = turns[0]?.question ?? draft;
  const words = text.trim().slice(0, 4 * TITLE_LENGTH).replace(/\s+/g, " ");
  return title || [...words].slice(0, TITLE_LENGTH).join("") || files[0]?.name || "New chat";
}

export function shownTurns({ turns, last }) {
  const byId = new Map(turns.map((turn) => [turn.id, turn]));
  const shown = [];
  for (let turn = byId.get(last); turn; turn = byId.get(turn.parent)) shown.push(turn);
  return shown.reverse();
}

export const childrenOf = (conversation, id) => conversation.turns.filter((turn) => turn.parent === id);

/** Show this turn, and the latest of what followed it. */
export function chooseTurn(conversation, turn) {
  for (let next = turn; next; next = childrenOf(conversation, next.id).at(-1)) conversation.last = next.id;
}

export function addTurn(conversation, parent, question, model) {
  const answer = { model, content: "", reasoning: "", facts: [], error: "", isEnded: false };
  const turn = { id: newId(), parent, question, answer };
  conversation.turns.push(turn);
  conversation.last = turn.id;
  conversation.updated = Date.now();
  return turn;
}

/** In OpenAI's form, with the name of the file at each place that an error may point to. */
export async function messagesOf(conversation) {
  const system = conversation.settings.system?.trim();
  const messages = system ? [{ role: "system", content: system }] : [];
  const fileNames = new Map();
  for (const { question, answer } of shownTurns(conversation)) {
    // A question that got no answer joins the next, since many templates refuse two in a row.
    if (messages.at(-1)?.role !== "user") messages.push({ role: "user", content: [] });
    const parts = messages.at(-1).content;
    for (const file of question.files) {
      fileNames.set(`messages[${messages.length - 1}].content[${parts.length}]`, file.name);
      parts.push(await partOf(file));
    }
    if (question.text && parts.at(-1)?.type === "text") parts.at(-1).text += `\n\n${question.text}`;
    else if (question.text) parts.push({ type: "text", text: question.text });
    if (answer.content) messages.push({ role: "assistant", content: answer.content });
  }
  for (const message of messages) {
    if (message.content.length === 1 && message.content[0].type === "text") message.content = message.content[0].text;
  }
  return { messages, fileNames };
}

async function partOf(file) {
  const blob = await blobOf(file);
  const url = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read; remove it, and attach it again.`));
    reader.readAsDataURL(blob);
  });
  if (file.kind === "document") return { type: "file", file: { filename: file.name, file_data: url } };
  return { type: `${file.kind}_url`, [`${file.kind}_url`]: { url } };
}
