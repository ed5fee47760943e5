// What the browser keeps: conversations and their files in IndexedDB, and a few small values.

export const VERSION = 1; // of all that is stored or exported. What has another version is left alone.

const unsavedBlobs = new Map(); // by attachment id
let opening = null;

function smallValues(storageName) {
  const fallback = new Map(); // for a browser that is set to store nothing
  return {
    get(name) {
      try {
        const stored = JSON.parse(window[storageName].getItem(`whimbrel.${name}`));
        return stored?.version === VERSION ? stored.value : fallback.get(name);
      } catch {
        return fallback.get(name);
      }
    },
    set(name, value) {
      try {
        window[storageName].setItem(`whimbrel.${name}`, JSON.stringify({ version: VERSION, value }));
      } catch {
        fallback.set(name, value);
      }
    },
  };
}

export const ofThisTab = smallValues("sessionStorage");
export const ofAllTabs = smallValues("localStorage");

// `crypto.randomUUID` exists only on localhost and over HTTPS.
export const newId = () => crypto.getRandomValues(new Uint32Array(3)).join("-");

const resultOf = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function openDatabase() {
  const request = indexedDB.open("whimbrel", VERSION);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("conversations", { keyPath: "id" });
    request.result.createObjectStore("files");
  };
  const database = await resultOf(request);
  database.onversionchange = () => database.close(); // a newer page, in another tab
  return database;
}

async function transact(mode, work) {
  const transaction = (await (opening ??= openDatabase())).transaction(["conversations", "files"], mode);
  const committed = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const working = work(transaction.objectStore("conversations"), transaction.objectStore("files"));
  return (await Promise.all([working, committed]))[0];
}

const isReadable = (conversation) => conversation?.version === VERSION;

export const loadAll = async () => (await transact("readonly", (stored) => resultOf(stored.getAll()))).filter(isReadable);

export async function load(id) {
  const conversation = await transact("readonly", (stored) => resultOf(stored.get(id)));
  return isReadable(conversation) ? conversation : null;
}

function attachmentIds({ turns, draft, edit }) {
  const questions = [...turns.map((turn) => turn.question), draft, edit];
  return questions.flatMap((question) => question?.files ?? []).map((file) => file.id);
}

/** Gives false, and writes nothing, if another tab has saved this conversation since this one read it. */
export async function save(conversation) {
  const revision = newId();
  let written = [];
  const isSaved = await transact("readwrite", async (stored, files) => {
    const earlier = await resultOf(stored.get(conversation.id));
    if (earlier && earlier.revision !== conversation.revision) return false;
    written = attachmentIds(conversation).filter((id) => unsavedBlobs.has(id));
    for (const id of written) files.put(unsavedBlobs.get(id), id);
    stored.put({ ...conversation, revision });
    return true;
  });
  for (const id of written) unsavedBlobs.delete(id);
  if (isSaved) conversation.revision = revision;
  return isSaved;
}

export const remove = (id) => transact("readwrite", (stored) => stored.delete(id));

export const removeUnusedFiles = () =>
  transact("readwrite", async (stored, files) => {
    const conversations = await resultOf(stored.getAll());
    if (!conversations.every(isReadable)) return;
    const used = new Set(conversations.flatMap(attachmentIds));
    for (const id of await resultOf(files.getAllKeys())) if (!used.has(id)) files.delete(id);
  });

/** Gives its id. It is written with the first conversation that names it. */
export function addBlob(blob) {
  const id = newId();
  unsavedBlobs.set(id, blob);
  return id;
}

export async function blobOf({ id, name }) {
  const blob = unsavedBlobs.get(id) ?? (await transact("readonly", (_, files) => resultOf(files.get(id))));
  if (!blob) throw new Error(`${name} is no longer in this browser's storage; remove it, and attach it again.`);
  return blob;
}
