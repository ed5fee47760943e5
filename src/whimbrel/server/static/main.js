// Choose the view, and learn what the model takes.

import "./chat.js";
import { acceptKinds } from "./attachments.js";
import { byId, notify, pause } from "./dom.js";
import { get } from "./server.js";
import { offerSettings } from "./settings.js";
import { watchWorkers } from "./workers.js";

function showView() {
  const shown = location.hash === "#workers" ? "#workers" : "#chat";
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === shown ? "page" : null;
    document.querySelector(link.hash).hidden = link.hash !== shown;
  }
  watchWorkers();
}

async function whenReady(path) {
  for (;;) {
    try {
      return await get(path);
    } catch (error) {
      notify(error.message); // the model is still loading, most likely
      await pause(1000);
    }
  }
}

addEventListener("hashchange", showView);
showView();
const props = await whenReady("props");
offerSettings(props, await whenReady("lora-adapters"));
acceptKinds(props.modalities);
notify("");
byId("model").textContent = props.model_alias;
byId("send").disabled = false;
