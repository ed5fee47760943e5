// Start the page, and choose the view.

import "./composer.js";
import "./dictation.js";
import "./sidebar.js";
import "./turns.js";
import "./workers.js";
import { byId, focusText } from "./dom.js";
import { watchServer } from "./models.js";
import { redraw, restore } from "./state.js";

function showView() {
  const shown = location.hash === "#workers" ? "#workers" : "#chat";
  for (const link of document.querySelectorAll("header nav a")) {
    link.ariaCurrent = link.hash === shown ? "page" : null;
    document.querySelector(link.hash).hidden = link.hash !== shown;
  }
  redraw();
}

addEventListener("hashchange", showView);
showView();
await restore();
byId("text").disabled = false; // only now is there a conversation to keep what is typed
focusText();
watchServer();
