// Each worker's load, from the latest reply of /health.

import { byId, element } from "./dom.js";
import { server } from "./models.js";
import { onRedraw } from "./state.js";

const NUM_SAMPLES = 60; // as many as the style sheet makes room for
const pasts = new Map(); // by name and process: a worker's latest total of output tokens, and its recent speeds

let drawn; // the reply that is on screen

onRedraw(() => {
  if (byId("workers").hidden) {
    pasts.clear();
    drawn = undefined;
  } else if (drawn !== server.health) {
    drawn = server.health;
    const { models = [], workers = [] } = drawn ?? {};
    const panels =
      models.length > 1
        ? models.flatMap((model) => model.workers.map((worker) => panel(`${model.name}, worker ${worker.id}`, worker)))
        : workers.map((worker) => panel(`Worker ${worker.id}`, worker));
    const remark = element("p", { className: "remark" }, drawn ? "No worker is running." : "Nothing is known of the workers.");
    byId("workers").replaceChildren(...(panels.length ? panels : [remark]));
  }
});

function panel(name, { pid, state, load }) {
  const title = element("h2", {}, name, element("span", { className: state }, state));
  if (!load) return element("section", {}, title);
  const speeds = record(`${name} ${pid}`, load.num_output_tokens);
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
