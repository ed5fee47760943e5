// The page is built from elements and text nodes alone. Nothing in it parses HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const button = (label, onclick, properties) => element("button", { type: "button", onclick, ...properties }, label);

/** Say what went wrong with the user's last act, with a button or two if given. An empty text clears it. */
export function notify(text, ...buttons) {
  byId("notice").replaceChildren(text, ...buttons);
  byId("notice").hidden = !text;
}

/** Children that are in place already stay, and with them the focus and what the reader has selected. */
export function setChildren(parent, children) {
  for (const child of [...parent.children]) if (!children.includes(child)) child.remove();
  children.forEach((child, place) => {
    if (parent.children[place] !== child) parent.insertBefore(child, parent.children[place] ?? null);
  });
}

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function copyButton(textOf, ariaLabel) {
  const made = button("Copy", copy, { ariaLabel, className: "copy" });
  async function copy() {
    made.textContent = await toClipboard(textOf()).then(() => "Copied", () => "Not copied");
    await pause(1500);
    made.textContent = "Copy";
  }
  return made;
}

async function toClipboard(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // That exists only on localhost and over HTTPS.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  if (!isCopied) throw new Error("The browser refused.");
}

export const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;

export function focusText() {
  if (!isTouchScreen()) byId("text").focus(); // there it would raise the keyboard
}

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
