// Shows Markdown. The server parses it into a tree of elements, which holds no HTML of the model's.

import { copy, html, sleep, updateText } from "./dom.js";
import { keyOrTimeout } from "./key.js";
import { call } from "./server.js";

const MIN_PAUSE_MS = 80;
const RETRY_MS = 1000;
const TIMEOUT_MS = 10_000;

const wanted = new WeakMap(); // the text that each element should show
const rendered = new WeakMap(); // the text that it shows as Markdown
const queue = new Set();
let isWorking = false;

/** The text shows as it is until its tree has come, and whenever the server gives none. */
export function showMarkdown(element, text) {
  if (wanted.get(element) === text) return;
  wanted.set(element, text);
  if (!rendered.has(element) || !text.startsWith(rendered.get(element))) showPlain(element);
  if (text) queue.add(element);
  if (!isWorking) work();
}

function showPlain(element) {
  rendered.delete(element);
  update(element, wanted.get(element) ? [["p", { class: "plain" }, wanted.get(element)]] : []);
}

/** Takes the last element first, as a chat opens at its end. Pauses keep a long reply from taking the model's CPU. */
async function work() {
  isWorking = true;
  await null; // the elements of this frame are not in the page yet
  while (queue.size) {
    const [element, startedAt] = [[...queue].at(-1), performance.now()];
    const text = wanted.get(element);
    queue.delete(element);
    if (!element.isConnected) continue;
    try {
      const tree = await (await call("markdown", { body: { text }, signal: AbortSignal.timeout(TIMEOUT_MS) })).json();
      if (!tree) showPlain(element);
      else if (wanted.get(element).startsWith(text)) {
        rendered.set(element, text);
        update(element, tree);
      }
    } catch (error) {
      showPlain(element);
      if (error.code !== 400 && error.code !== 413) queue.add(element);
      await (error.code === 401 ? keyOrTimeout() : sleep(RETRY_MS));
    }
    if (element.closest(".running"))
      await sleep(Math.min(RETRY_MS, Math.max(MIN_PAUSE_MS, 4 * (performance.now() - startedAt))));
  }
  isWorking = false;
}

/** Changes only the nodes and characters that differ, so a selection and a scrolled block stay as they are. */
function update(parent, nodes) {
  nodes.forEach((node, index) => {
    const present = parent.childNodes[index];
    if (typeof node === "string" && present instanceof Text) return updateText(present, node);
    const [tag, attributes, ...children] = typeof node === "string" ? [] : dressed(node);
    const made = !tag ? new Text(node) : present?.localName === tag ? present : html(tag);
    if (made !== present) present ? present.replaceWith(made) : parent.append(made);
    if (!tag) return;
    for (const name of made.getAttributeNames()) if (!(name in attributes)) made.removeAttribute(name);
    for (const [name, value] of Object.entries(attributes))
      if (made.getAttribute(name) !== value) made.setAttribute(name, value);
    if (tag === "button") made.onclick ??= () => copy(made, made.closest("figure").querySelector("pre").textContent);
    if (tag !== "button" || made !== present) update(made, children); // a pressed button says "Copied"
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

function dressed([tag, attributes, ...children]) {
  if (tag === "a") return [tag, { ...attributes, target: "_blank", rel: "noopener noreferrer" }, ...children];
  if (tag === "table") return [tag, { tabindex: "0" }, ...children];
  if (tag !== "pre" || !("data-language" in attributes)) return [tag, attributes, ...children];
  const button = ["button", { type: "button", class: "quiet", "aria-label": "Copy code" }, "Copy"];
  const caption = ["figcaption", {}, ["span", {}, attributes["data-language"]], button];
  return ["figure", { class: "code" }, caption, ["pre", { tabindex: "0" }, ...children]];
}
