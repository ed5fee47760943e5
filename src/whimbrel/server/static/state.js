// The conversations in memory, kept in step with the store and with other tabs. Views draw from here.

import { isBlank, newConversation, titleOf } from "./conversation.js";
import { notify } from "./dom.js";
import * as store from "./store.js";

export const conversations = new Set();
export const underWay = new Map(); // by conversation: its request's {turn, controller, progress}
export let current = blankConversation();

const views = [];
const unsaved = new Set();
const otherTabs = new BroadcastChannel("whimbrel");
let beingSaved = null;

export const onRedraw = (draw) => views.push(draw);

export function redraw() {
  for (const draw of views) draw();
}

/** Call it after every change of a conversation. */
export function changed(conversation = current) {
  if (conversations.has(conversation)) unsaved.add(conversation);
  if (!beingSaved) saveAll();
  redraw();
}

export function open(conversation = blankConversation()) {
  conversations.add(conversation);
  current = conversation;
  store.ofThisTab.set("open", conversation.id);
  redraw();
}

export async function remove(conversation) {
  underWay.get(conversation)?.controller.abort();
  forget(conversation);
  try {
    await store.remove(conversation.id);
    otherTabs.postMessage(conversation.id);
    await store.removeUnusedFiles();
  } catch (error) {
    warnOfStorage(error);
  }
}

export async function restore() {
  try {
    for (const conversation of await store.loadAll()) {
      if (isBlank(conversation) && conversation.id !== store.ofThisTab.get("open")) await store.remove(conversation.id);
      else if (!withId(conversation.id)) conversations.add(conversation); // another tab may have told of it meanwhile
    }
  } catch (error) {
    warnOfStorage(error);
  }
  for (const rescued of store.ofThisTab.get("unsaved") ?? []) {
    const stored = withId(rescued.id);
    conversations.delete(stored);
    conversations.add(Object.assign(rescued, { revision: stored?.revision ?? null }));
    changed(rescued);
  }
  store.ofThisTab.set("unsaved", []);
  open(withId(store.ofThisTab.get("open")));
  store.removeUnusedFiles().catch(warnOfStorage);
}

function blankConversation() {
  return newConversation(store.ofAllTabs.get("model") ?? null, store.ofAllTabs.get("settings") ?? {});
}

const withId = (id) => [...conversations].find((conversation) => conversation.id === id);

function forget(conversation) {
  conversations.delete(conversation);
  unsaved.delete(conversation);
  if (conversation === current) open();
  else redraw();
}

async function saveAll() {
  for (beingSaved of unsaved) {
    unsaved.delete(beingSaved);
    await save(beingSaved).catch(warnOfStorage);
  }
  beingSaved = null;
}

async function save(conversation) {
  if (isBlank(conversation) && !conversation.revision) return;
  while (!(await store.save(conversation))) {
    // Two tabs have changed it at once, so both versions are kept.
    const other = await store.load(conversation.id);
    if (other) conversations.add(other);
    Object.assign(conversation, { id: store.newId(), title: `${titleOf(conversation)} (copy)` });
    open(current);
  }
  otherTabs.postMessage(conversation.id);
}

function warnOfStorage(error) {
  notify(`This browser does not let the page store conversations, so a reload loses what is new (${error?.message}).`);
}

const isBusy = (conversation) => unsaved.has(conversation) || conversation === beingSaved || underWay.has(conversation);

otherTabs.onmessage = async ({ data: id }) => {
  const stored = await store.load(id);
  const own = withId(id);
  if (own && isBusy(own)) return;
  if (own && !stored) return forget(own);
  if (own) Object.assign(own, stored);
  else if (stored) conversations.add(stored);
  redraw();
};

// A transaction does not outlive its page, but this storage is written at once.
addEventListener("pagehide", () => store.ofThisTab.set("unsaved", [...conversations].filter(isBusy)));
addEventListener("pageshow", (event) => event.persisted && store.ofThisTab.set("unsaved", []));
