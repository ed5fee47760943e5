// The settings dialog. An empty field sends nothing, so the server's default applies.

import { byId, element } from "./dom.js";

const form = byId("settings").querySelector("form");
const fields = form.elements;
const numbers = [...byId("sampling").querySelectorAll("input")];
const scales = new Map(); // inputs, by adapter id

function applyTheme() {
  localStorage.theme = document.documentElement.dataset.theme = fields.theme.value;
}

fields.theme.value = localStorage.theme ?? "";
fields.theme.onchange = applyTheme;
applyTheme();
byId("open-settings").onclick = () => byId("settings").showModal();

export function offerSettings(props, adapters) {
  for (const input of numbers) {
    const preset = props.default_generation_settings.params[input.name];
    if (preset >= 0) input.placeholder = preset;
  }
  byId("thinking").hidden = !props.chat_template.includes("enable_thinking");
  byId("adapters").hidden = !adapters.length;
  for (const { id, name, path, scale } of adapters) {
    scales.set(id, element("input", { type: "number", step: "any", defaultValue: scale }));
    byId("adapters").append(element("label", {}, name ?? path.split(/[\\/]/).pop(), scales.get(id)));
  }
}

export function requestBody(messages) {
  const system = fields.system.value.trim();
  const body = { messages: system ? [{ role: "system", content: system }, ...messages] : messages };
  for (const input of numbers.filter((each) => each.value)) body[input.name] = Number(input.value);
  if (fields.thinking.value) body.enable_thinking = fields.thinking.value === "true";
  if (scales.size) body.lora = [...scales].map(([id, input]) => ({ id, scale: Number(input.value) }));
  return body;
}
