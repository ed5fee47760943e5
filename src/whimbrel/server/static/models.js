// What is true of the server: whether it answers, its models and its workers.

import { button, byId, element, pause, setText } from "./dom.js";
import { askForKey, get, health, KeyError } from "./server.js";
import { changed, current, onRedraw, redraw } from "./state.js";
import { ofAllTabs } from "./store.js";

const POLL_MS = 1000;
const STATE_WORDS = { unloaded: " (not loaded)", loading: " (loading)", failed: " (failed)" };

export const server = {
  health: null, // the latest reply, or null if there was none
  models: [], // empty unless it takes requests
  signature: "", // differs whenever a model or a worker has come or gone
  problem: null,
};

const picker = byId("model");
const keyButton = button("Enter the key", askForKey);

// A model whose files cannot be read has no tasks, and the attempt to use it says why.
const chatModels = () => server.models.filter(({ tasks }) => tasks.includes("generate") || !tasks.length);

export const speechModel = () => server.models.find(({ tasks }) => tasks.includes("transcribe"));

/** The one that the conversation names, if the server still has it. */
export const modelOf = (conversation) => chatModels().find(({ id }) => id === conversation.model) ?? chatModels()[0];

export const query = (model) => `?model=${encodeURIComponent(model.id)}`;

export async function watchServer() {
  for (;;) {
    if (!document.hidden || !server.health) await poll();
    await pause(POLL_MS);
  }
}

/** Only /health is polled, since it is neither logged nor loads a model. */
async function poll() {
  let reply = null;
  try {
    reply = await health();
    if (reply.error) throw new Error(reply.error.message);
    const signature = JSON.stringify(reply.models?.map(({ name, state, workers }) => [name, state, workers.map(({ pid }) => pid)]));
    if (signature !== server.signature || !signature) server.models = (await get("v1/models")).data;
    Object.assign(server, { health: reply, signature, problem: null });
  } catch (problem) {
    Object.assign(server, { health: reply, models: [], signature: "", problem });
  }
  redraw();
}

function statusText(model) {
  if (server.problem) return server.problem.message;
  if (!model) return server.models.length ? "This server has no model that can chat." : "";
  const failure = server.health.models?.find(({ name }) => name === (model.parent ?? model.id))?.error;
  return model.state === "failed" ? `${model.id} failed to load. ${failure ?? ""}` : "";
}

onRedraw(() => {
  const model = modelOf(current);
  const options = chatModels().map(({ id, state }) => [id, id + (STATE_WORDS[state] ?? "")]);
  if (!options.length) options.push(["", "No model"]);
  if (JSON.stringify(options) !== JSON.stringify([...picker.options].map(({ value, textContent }) => [value, textContent]))) {
    picker.replaceChildren(...options.map(([value, label]) => element("option", { value }, label)));
  }
  if (picker.value !== (model?.id ?? "")) picker.value = model?.id ?? "";
  picker.disabled = !model;
  const text = statusText(model);
  setText(byId("status-text"), text);
  byId("status").hidden = !text;
  keyButton.hidden = !(server.problem instanceof KeyError);
});

byId("status").append(keyButton);
picker.onchange = () => {
  current.model = picker.value;
  ofAllTabs.set("model", picker.value);
  changed();
};
