// Files that wait to be sent: by button, by drop or by paste.

import { button, byId, element, notify } from "./dom.js";

// For the files whose type a browser does not know.
const KINDS_BY_ENDING = { image: /\.(heic|heif|avif|tiff?)$/i, audio: /\.(flac|opus|m4a|aac)$/i, video: /\.(mkv|avi|mov)$/i };
const TAGS = { image: "img", audio: "audio", video: "video" };

let kinds = [];
const waiting = new Map(); // attachments, by their item in the list

export function acceptKinds(modalities) {
  kinds = modalities.filter((kind) => kind in TAGS);
  byId("files").accept = kinds.map((kind) => `${kind}/*`).join();
  byId("attach").hidden = !kinds.length;
  const named = new Intl.ListFormat("en", { type: "disjunction" }).format(kinds.map((kind) => (kind === "image" ? "an image" : kind)));
  byId("invitation").textContent = kinds.length ? `Drop, paste or attach ${named} to ask about it.` : "This model reads text.";
}

export const hasAttachments = () => waiting.size > 0;

/** Each has a `preview` element, and a promise of its `part` of a message. */
export function takeAttachments() {
  const taken = [...waiting.values()];
  waiting.clear();
  byId("attachments").replaceChildren();
  return taken;
}

function attach(files) {
  notify("");
  for (const file of files) {
    const kind = kinds.find((each) => file.type.startsWith(`${each}/`) || KINDS_BY_ENDING[each].test(file.name));
    if (!kind) {
      notify(`${file.name} cannot be sent: this model takes only ${["text", ...kinds].join(", ")}.`);
      continue;
    }
    const src = URL.createObjectURL(file);
    const remove = () => {
      waiting.delete(item);
      item.remove();
      URL.revokeObjectURL(src);
      byId("text").focus();
    };
    const thumbnail = kind === "image" ? element("img", { src, alt: "" }) : "";
    const item = element("li", {}, thumbnail, element("span", {}, file.name), button("×", remove, { ariaLabel: `Remove ${file.name}` }));
    waiting.set(item, { preview: element(TAGS[kind], { src, alt: file.name, controls: true }), part: partOf(file, kind) });
    byId("attachments").append(item);
  }
  byId("text").focus();
}

function partOf(file, kind) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ type: `${kind}_url`, [`${kind}_url`]: { url: reader.result } });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

function onFiles(type, transferOf) {
  document.addEventListener(type, (event) => {
    document.body.classList.remove("dropping");
    const { files, types } = transferOf(event);
    // A spreadsheet's cells are copied with a picture of them; their text is what is meant.
    if (!files.length || (types.includes("text/html") && types.includes("text/plain") && type === "paste")) return;
    event.preventDefault();
    attach(files);
  });
}

onFiles("drop", (event) => event.dataTransfer);
onFiles("paste", (event) => event.clipboardData);
document.addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dropping");
});
document.addEventListener("dragleave", () => document.body.classList.remove("dropping"));
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  attach(target.files);
  target.value = ""; // so that the same file can be chosen again
};
