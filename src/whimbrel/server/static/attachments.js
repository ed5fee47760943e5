// Files, by button, by drop or by paste. An attachment is {id, name, kind}, and the store has its bytes.

import { byId, element, focusText, notify } from "./dom.js";
import { modelOf } from "./models.js";
import { changed, current } from "./state.js";
import { addBlob, blobOf } from "./store.js";

const MAX_FILE_BYTES = 256 * 2 ** 20; // more does not fit in one string as base64; a server's own limit may be lower
// For the files whose type a browser does not know.
const KINDS_BY_ENDING = { image: /\.(heic|heif|avif|tiff?)$/i, audio: /\.(flac|opus|m4a|aac)$/i, video: /\.(mkv|avi|mov)$/i };
// Text that a browser takes for media. The server tells a real video with such a name by its bytes.
const TEXT_ENDINGS = /\.(svg|m?ts|mod|m3u8?)$/i;
const TAGS = { image: "img", audio: "audio", video: "video" };

export const beingRead = new Set(); // promises of files that are not yet attached
const urls = new Map(); // promises of object URLs, by attachment id

/** Whatever is not media goes as a document: the server reads PDF and text, and refuses the rest by name. */
function kindOf({ name, type }) {
  if (TEXT_ENDINGS.test(name)) return "document";
  return Object.keys(TAGS).find((kind) => type.startsWith(`${kind}/`) || KINDS_BY_ENDING[kind].test(name)) ?? "document";
}

/** The media itself, or its name if it is a document or this browser cannot show it. */
export function previewOf(file) {
  const label = element("span", { className: "file" }, file.name);
  if (file.kind === "document") return label;
  const media = element(TAGS[file.kind], { alt: file.name, title: file.name, controls: true });
  media.onerror = () => media.replaceWith(label);
  if (!urls.has(file.id)) urls.set(file.id, blobOf(file).then(URL.createObjectURL));
  urls.get(file.id).then((url) => (media.src = url), media.onerror);
  return media;
}

async function attachmentOf(file, model) {
  const kind = kindOf(file);
  if (model && kind !== "document" && !model.modalities.includes(kind)) {
    throw new Error(`${file.name} cannot be sent: ${model.id} takes no ${kind}.`);
  }
  if (file.size > MAX_FILE_BYTES) throw new Error(`${file.name} cannot be sent: it is over ${MAX_FILE_BYTES / 2 ** 20} MiB.`);
  // A copy, since the file on disk may change or go.
  const bytes = await file.arrayBuffer().catch(() => {
    throw new Error(`${file.name} cannot be read. If it is a folder, attach the files in it.`);
  });
  // Opened in a tab of its own, a blob with a type of text or XML could run scripts as this page.
  const type = kind === "document" || /xml/i.test(file.type) ? "application/octet-stream" : file.type;
  return { id: addBlob(new Blob([bytes], { type })), name: file.name, kind };
}

async function attach(files) {
  const conversation = current;
  const reading = Promise.allSettled([...files].map((file) => attachmentOf(file, modelOf(conversation))));
  beingRead.add(reading);
  const outcomes = await reading;
  beingRead.delete(reading);
  (conversation.edit ?? conversation.draft).files.push(...outcomes.flatMap(({ value }) => value ?? []));
  notify(outcomes.flatMap(({ reason }) => reason?.message ?? []).join(" "));
  changed(conversation);
  focusText();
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
