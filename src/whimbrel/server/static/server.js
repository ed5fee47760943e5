// Requests to the server. Paths are relative, so that the page also works behind a proxy's prefix.

import { byId } from "./dom.js";
import { ofThisTab } from "./store.js";

const HEALTH_TIMEOUT_MS = 10_000;

let asking = null;
let isKeyDeclined = false;

export class KeyError extends Error {
  message = "This server needs an API key.";
}

/** Requests that are refused together share one dialog. */
export function askForKey() {
  const dialog = byId("key");
  const input = dialog.querySelector("input");
  return (asking ??= new Promise((resolve) => {
    byId("key-refused").hidden = !ofThisTab.get("key");
    dialog.returnValue = "";
    dialog.onclose = () => {
      isKeyDeclined = dialog.returnValue !== "connect";
      if (!isKeyDeclined) ofThisTab.set("key", input.value.trim());
      input.value = "";
      asking = null;
      resolve();
    };
    dialog.showModal();
  }));
}

async function request(path, options = {}) {
  for (;;) {
    if (isKeyDeclined && path !== "health") throw new KeyError();
    const key = ofThisTab.get("key");
    const headers = { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
    const response = await fetch(path, { ...options, headers }).catch((error) => {
      throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
    });
    if (response.status !== 401 || path === "health") return response;
    if (!isKeyDeclined && key === ofThisTab.get("key")) await askForKey();
  }
}

async function checked(response) {
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

export const get = async (path) => (await checked(await request(path))).json();

export const post = async (path, body) => (await checked(await request(path, { method: "POST", body }))).json();

/** A server that is not ready says why here too, under `error`. */
export async function health() {
  const response = await request("health", { signal: AbortSignal.timeout(HEALTH_TIMEOUT_MS) });
  const body = await response.json().catch(() => null);
  if (!body?.status) throw new Error(body?.error?.message ?? `The server cannot be reached (${response.status}).`);
  return body;
}

export async function* chatChunks(fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true }, return_progress: true });
  const headers = { "content-type": "application/json" };
  const response = await checked(await request("v1/chat/completions", { method: "POST", headers, body, signal }));
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the answer ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
