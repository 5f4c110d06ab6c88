// Tells the user what went wrong in the page, and what can be undone.

import { button, byId, html, setText } from "./dom.js";

const UNDO_MS = 30_000;

export const showProblem = (text) => setText(byId("problem"), text);

/** Runs something that the user asked for. Its failure takes the place of the last one. */
export async function attempt(action) {
  showProblem("");
  try {
    await action();
  } catch (error) {
    showProblem(error.message);
  }
}

export function offerUndo(text, undo) {
  const undone = () => attempt(undo).then(() => notice.remove());
  const close = button("×", () => notice.remove(), { class: "quiet", "aria-label": "Dismiss" });
  const notice = html("p", {}, html("span", {}, text), button("Undo", undone), close);
  byId("undos").prepend(notice);
  setTimeout(() => notice.remove(), UNDO_MS);
}
