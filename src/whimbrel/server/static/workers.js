// Each worker's load, read once a second while this view is shown.

import { byId, element, notify, pause } from "./dom.js";
import { health } from "./server.js";

const NUM_SAMPLES = 60; // as many as the style sheet makes room for
const pasts = new Map(); // by worker id: its latest total of output tokens, and its recent speeds

let isWatching = false;

export async function watchWorkers() {
  if (isWatching) return;
  isWatching = true;
  let hasFailed = false;
  while (!byId("workers").hidden) {
    try {
      const { workers = [] } = await health();
      byId("workers").replaceChildren(...workers.map(card));
      if (hasFailed) notify("");
      hasFailed = false;
    } catch (error) {
      notify(error.message);
      hasFailed = true;
    }
    await pause(1000);
  }
  pasts.clear();
  isWatching = false;
}

function card({ id, state, load }) {
  const title = element("h2", {}, `Worker ${id}`, element("span", { className: state }, state));
  if (!load) return element("section", {}, title);
  const speeds = record(id, load.num_output_tokens);
  const figures = [
    figure("Running", load.num_running),
    figure("Waiting", load.num_waiting),
    gauge("KV cache in use", load.kv_cache_usage),
    gauge("Cache hit rate", load.num_cached_tokens / (load.num_prompt_tokens || 1)),
    figure("Throughput", speeds.length ? `${Math.round(speeds.at(-1))} tok/s` : "–"),
    figure("Tokens written", load.num_output_tokens.toLocaleString()),
  ];
  const bars = speeds.map((speed) => withShare(element("div"), speed / Math.max(...speeds, 1)));
  const history = element("div", { className: "history", role: "img", ariaLabel: "Throughput in the last minute" }, ...bars);
  return element("section", {}, title, element("dl", {}, ...figures), history);
}

function record(id, total) {
  const [past, now] = [pasts.get(id), performance.now()];
  // A restarted worker counts from zero again.
  const speeds = past ? [...past.speeds, (1000 * Math.max(total - past.total, 0)) / (now - past.now)] : [];
  pasts.set(id, { total, now, speeds: speeds.slice(-NUM_SAMPLES) });
  return pasts.get(id).speeds;
}

const figure = (name, ...value) => element("div", {}, element("dt", {}, name), element("dd", {}, ...value));

const gauge = (name, share) => figure(name, `${(100 * share).toFixed(1)}%`, withShare(element("div", { className: "gauge" }), share));

function withShare(shape, share) {
  shape.style.setProperty("--share", `${100 * share}%`);
  return shape;
}
