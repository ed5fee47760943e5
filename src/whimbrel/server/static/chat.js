// Ask a question, and write its answer into the conversation.

import { addTurn, messagesOf, titleOf } from "./conversation.js";
import { notify } from "./dom.js";
import { modelOf, server } from "./models.js";
import { warmRenderer } from "./rendered.js";
import { chatChunks } from "./server.js";
import { requestFields } from "./settings.js";
import { changed, current, redraw, underWay } from "./state.js";

const SAVE_INTERVAL_MS = 1000;
const PLACE = /(messages\[\d+\]\.content\[\d+\])(?:\.\w+)*/g;

let isRedrawDue = false;

/**
 * If it fails before any word, the conversation is put back as it was, and `onRefusal` is called. A question that is
 * stopped by then stays, unless it is a retry.
 */
export async function ask(conversation, parent, question, { isRetry = false, onRefusal = () => {} }) {
  const model = modelOf(conversation);
  if (!model) return notify(server.problem?.message ?? "The server has no model that can chat.");
  const lastBefore = conversation.last;
  const turn = addTurn(conversation, parent, question, model.id);
  const work = { turn, controller: new AbortController(), progress: null };
  const { answer } = turn;
  conversation.model = model.id;
  underWay.set(conversation, work);
  notify("");
  changed(conversation);
  warmRenderer();
  try {
    await stream(conversation, model, work);
  } catch (error) {
    const isStopped = work.controller.signal.aborted;
    const hasBegun = Boolean(answer.content || answer.reasoning);
    if (isStopped && (hasBegun || !isRetry)) {
      answer.facts = ["Stopped"];
    } else if (hasBegun) {
      answer.error = error.message;
    } else {
      conversation.turns = conversation.turns.filter((each) => each !== turn);
      conversation.last = lastBefore;
      onRefusal();
      if (!isStopped) notify(conversation === current ? error.message : `${titleOf(conversation)}: ${error.message}`);
    }
  }
  answer.isEnded = true;
  underWay.delete(conversation);
  changed(conversation);
}

export const stop = () => underWay.get(current)?.controller.abort();

// Firefox breaks requests off before a page is left, which would pass for a failure of the server.
addEventListener("beforeunload", () => underWay.forEach(({ controller }) => controller.abort()));

async function stream(conversation, model, work) {
  const { answer } = work.turn;
  const { messages, fileNames } = await messagesOf(conversation);
  const fields = await requestFields(conversation.settings, model);
  let savedAt = performance.now();
  try {
    for await (const chunk of chatChunks({ model: model.id, messages, ...fields }, work.controller.signal)) {
      const [choice] = chunk.choices;
      answer.reasoning += choice?.delta.reasoning_content ?? "";
      answer.content += choice?.delta.content ?? "";
      if (choice?.finish_reason === "length") answer.facts.push("Cut off at the token limit");
      if (chunk.usage) answer.facts.push(...factsOf(chunk));
      work.progress = chunk.prompt_progress ?? work.progress;
      if (performance.now() - savedAt > SAVE_INTERVAL_MS) {
        savedAt = performance.now();
        changed(conversation);
      }
      redrawSoon();
    }
  } catch (error) {
    throw new Error(withFileNames(error.message, fileNames));
  }
}

/** The server names a file by its place in the request, and a document by its name as well. */
function withFileNames(message, fileNames) {
  for (const [place, name] of fileNames) message = message.replace(`${place} (${name})`, place);
  return message.replace(PLACE, (whole, place) => fileNames.get(place) ?? whole);
}

function redrawSoon() {
  if (isRedrawDue) return;
  isRedrawDue = true;
  requestAnimationFrame(() => {
    isRedrawDue = false;
    redraw();
  });
}

function factsOf({ usage, timings }) {
  return [
    `${usage.completion_tokens} tokens`,
    ...(timings.predicted_per_second ? [`${timings.predicted_per_second.toFixed(1)} tok/s`] : []),
    `first after ${(timings.prompt_ms / 1000).toFixed(2)} s`,
    `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`,
  ];
}
