// Elements are built from nodes and strings, never from markup, so any text stays text.

export const byId = (id) => document.getElementById(id);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter(Boolean));
  return element;
}

export const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Changes only the end that differs, which keeps a selection before it and spares a screen reader. */
export function updateText(node, text) {
  const old = node.data;
  let same = text.startsWith(old) ? old.length : 0;
  while (same < old.length && old[same] === text[same]) same++;
  if (old !== text) node.replaceData(same, old.length - same, text.slice(same));
}

export function setText(element, text) {
  if (text && element.firstChild) updateText(element.firstChild, text);
  else if (text || element.firstChild) element.textContent = text;
}

export const count = (number) => Math.round(number).toLocaleString("en");
export const percent = (share) => `${Math.floor(share * 100 + 1e-9)}%`;
export const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export function button(text, onclick, attributes = {}) {
  return Object.assign(html("button", { type: "button", ...attributes }, text), { onclick });
}

/** Uses the older command, since the clipboard API is missing on a plain HTTP address other than localhost. */
export function copy(pressed, text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  setText(pressed, isCopied ? "Copied" : "Not copied");
  setTimeout(() => setText(pressed, "Copy"), 1500);
}
