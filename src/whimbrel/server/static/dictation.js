// Record speech, and put its transcription in the box.

import { button, byId, focusText, notify, setText } from "./dom.js";
import { speechModel } from "./models.js";
import { post } from "./server.js";
import { changed, current, onRedraw, redraw } from "./state.js";

const MAX_RECORDING_MS = 10 * 60_000;
const LABELS = { idle: "Dictate", starting: "Dictate", recording: "End dictation", transcribing: "Transcribing…" };

const control = byId("dictate");
let state = "idle";
let recorder = null;

function enter(next) {
  state = next;
  redraw();
}

async function record(conversation) {
  enter("starting");
  let microphone;
  try {
    microphone = await navigator.mediaDevices.getUserMedia({ audio: true });
  } catch (error) {
    notify(navigator.mediaDevices ? `The microphone cannot be used: ${error.message}` : "Dictation needs localhost or HTTPS.");
    return enter("idle");
  }
  recorder = new MediaRecorder(microphone);
  const limit = setTimeout(() => recorder.stop(), MAX_RECORDING_MS);
  recorder.ondataavailable = ({ data }) => {
    clearTimeout(limit);
    for (const track of microphone.getTracks()) track.stop();
    transcribe(conversation, data);
  };
  recorder.start();
  notify("");
  enter("recording");
}

async function transcribe(conversation, recording) {
  enter("transcribing");
  const form = new FormData();
  form.set("file", recording, "dictation");
  if (speechModel()) form.set("model", speechModel().id);
  try {
    const words = (await post("v1/audio/transcriptions", form)).text.trim();
    const question = conversation.edit ?? conversation.draft;
    question.text += words && /\S$/.test(question.text) ? ` ${words}` : words;
    notify(words ? "" : "No speech was heard.");
    changed(conversation);
    focusText();
  } catch (error) {
    const again = button("Try again", () => state === "idle" && transcribe(conversation, recording));
    notify(`The dictation could not be transcribed. ${error.message}`, again);
  }
  enter("idle");
}

control.onclick = () => (state === "recording" ? recorder.stop() : record(current));
onRedraw(() => {
  control.hidden = state === "idle" && !speechModel();
  control.disabled = state === "starting" || state === "transcribing";
  control.classList.toggle("error", state === "recording");
  setText(control, LABELS[state]);
});
