// The page is built from elements and text nodes alone. Nothing in it parses HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const button = (label, onclick, properties) => element("button", { type: "button", onclick, ...properties }, label);

export function notify(text) {
  Object.assign(byId("notice"), { textContent: text, hidden: !text });
}

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
