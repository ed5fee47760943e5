// The settings dialog. Each conversation has its own, and a new one starts from the latest. An empty field sends
// nothing, so the server's default applies. Only a valid value is ever kept.

import { byId, element } from "./dom.js";
import { modelOf, query } from "./models.js";
import { get } from "./server.js";
import { changed, current } from "./state.js";
import { ofAllTabs } from "./store.js";

const MAX_SCALE = 100;

const dialog = byId("settings");
const form = dialog.querySelector("form");
const fields = form.elements;
const numbers = [...byId("sampling").querySelectorAll("input")];

function applyTheme() {
  document.documentElement.dataset.theme = fields.theme.value;
  ofAllTabs.set("theme", fields.theme.value);
}

/** As the page stored it before its storage had a version. */
function earlierTheme() {
  try {
    return localStorage.getItem("theme") ?? "";
  } catch {
    return "";
  }
}

function show() {
  const { settings } = current;
  for (const field of [fields.system, fields.thinking, ...numbers]) field.value = settings[field.name] ?? "";
  for (const input of numbers) input.placeholder = input.dataset.unset ?? "";
  byId("thinking").hidden = false;
  showAdapters([]);
  dialog.showModal();
  const model = modelOf(current);
  // Asking about a model would load it. If this fails, the page's status line says why.
  if (model?.state === "loaded") showDefaults(model).catch(() => {});
}

async function showDefaults(model) {
  const [props, adapters] = await Promise.all([get(`props${query(model)}`), get(`lora-adapters${query(model)}`)]);
  for (const input of numbers) {
    const preset = props.default_generation_settings.params[input.name];
    if (preset >= 0) input.placeholder = preset;
  }
  byId("thinking").hidden = !props.chat_template.includes("enable_thinking") && !fields.thinking.value;
  showAdapters(model.parent ? [] : adapters); // an adapter's own name has chosen already
}

function showAdapters(adapters) {
  const labels = adapters.map(({ path, scale }) => {
    const limits = { type: "number", step: "any", min: -MAX_SCALE, max: MAX_SCALE };
    const input = element("input", { ...limits, placeholder: scale, value: current.settings.scales?.[path] ?? "" });
    input.dataset.path = path;
    return element("label", {}, path.split(/[\\/]/).pop(), input);
  });
  byId("adapters").replaceChildren(byId("adapters").firstElementChild, ...labels);
  byId("adapters").hidden = !adapters.length;
}

/** When a field is left, not at each key: the first digits of a number that is too large are valid too. */
function keep(field) {
  if (!field.validity.valid || field === fields.theme) return;
  const settings = structuredClone(current.settings);
  const { path } = field.dataset;
  const [values, name] = path ? [(settings.scales ??= {}), path] : [settings, field.name];
  if (field.value) values[name] = field.type === "number" ? Number(field.value) : field.value;
  else delete values[name];
  current.settings = settings;
  ofAllTabs.set("settings", settings);
  changed();
}

export async function requestFields(settings, model) {
  const body = {};
  for (const { name } of numbers) if (name in settings) body[name] = settings[name];
  if (settings.thinking) body.enable_thinking = settings.thinking === "true";
  const scales = settings.scales ?? {};
  if (Object.keys(scales).length && !model.parent) {
    const adapters = await get(`lora-adapters${query(model)}`);
    if (adapters.length) body.lora = adapters.map(({ id, path, scale }) => ({ id, scale: scales[path] ?? scale }));
  }
  return body;
}

fields.theme.value = ofAllTabs.get("theme") ?? earlierTheme();
fields.theme.onchange = applyTheme;
applyTheme();
byId("open-settings").onclick = show;
form.onchange = ({ target }) => keep(target);
fields.system.oninput = () => keep(fields.system);
dialog.oncancel = (event) => {
  if (!form.reportValidity()) event.preventDefault(); // a second Escape may close it all the same
};
dialog.onclose = () => form.querySelectorAll("input, textarea, select").forEach(keep);
