// Requests to the server. Paths are relative, so that the page also works behind a proxy's prefix.

import { byId } from "./dom.js";

let asking = null;

/** Requests that are refused together share one dialog. */
function askForKey() {
  const dialog = byId("key");
  const input = dialog.querySelector("input");
  return (asking ??= new Promise((resolve) => {
    byId("key-refused").hidden = !sessionStorage.key;
    dialog.onclose = () => {
      sessionStorage.key = input.validity.valid ? input.value.trim() : "";
      input.value = "";
      asking = null;
      resolve();
    };
    dialog.showModal();
  }));
}

async function request(path, options) {
  for (;;) {
    const headers = { "content-type": "application/json" };
    if (sessionStorage.key) headers.authorization = `Bearer ${sessionStorage.key}`;
    const response = await fetch(path, { ...options, headers }).catch((error) => {
      throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
    });
    if (response.status !== 401) return response;
    await askForKey();
  }
}

async function checked(response) {
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

export const get = async (path) => (await checked(await request(path))).json();

/** It lists the workers even when none of them is ready. */
export const health = async () => (await request("health")).json();

export async function* chatChunks(body, signal) {
  const content = JSON.stringify({ ...body, stream: true, stream_options: { include_usage: true } });
  const response = await checked(await request("v1/chat/completions", { method: "POST", body: content, signal }));
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection was lost before the answer ended.");
}
