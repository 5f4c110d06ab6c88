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

/** Leaves equal text alone, which keeps a selection in it and spares a screen reader. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export const count = (number) => Math.round(number).toLocaleString("en");
export const percent = (share) => `${Math.floor(share * 100 + 1e-9)}%`;
export const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

const SOURCES = { slot: "slot", shared: "shared", ram: "RAM", disk: "disk", replica: "another replica" };

export function cachedShare(cached, total, sources = {}) {
  const parts = Object.entries(sources).filter(([, tokens]) => tokens);
  const from = parts.map(([source, tokens]) => `${count(tokens)} ${SOURCES[source] ?? source}`).join(", ");
  return `${percent(cached / total)} of ${count(total)} prompt tokens cached${from && ` (${from})`}`;
}
