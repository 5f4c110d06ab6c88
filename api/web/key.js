// Asks for the API key.

import { byId, setText, sleep } from "./dom.js";
import { hasKey, setKey } from "./server.js";

const RETRY_MS = 10_000;

let entered = Promise.withResolvers();
let hasDeclined = false;
let isAsking = false; // the page has opened the dialog, and not the user

/** Waits for a new key, though not for ever, since the server may come back without one. */
export const keyOrTimeout = () => Promise.race([entered.promise, sleep(RETRY_MS)]);

/** Opens the dialog after the server has refused a request, unless the user has cancelled it before. */
export function askForKey() {
  byId("change-key").hidden = false;
  isAsking = true;
  if (!hasDeclined) openDialog(hasKey() ? "The server refused that key." : "");
}

export function stopAskingForKey() {
  byId("change-key").hidden = !hasKey();
  setText(byId("key-problem"), "");
  if (isAsking) byId("key-dialog").close();
  isAsking = false;
}

function openDialog(problem) {
  setText(byId("key-problem"), problem);
  if (!byId("key-dialog").open) byId("key-dialog").showModal();
}

export function startKeyDialog(onNewKey) {
  const dialog = byId("key-dialog");
  byId("change-key").onclick = () => openDialog("");
  byId("cancel-key").onclick = () => {
    hasDeclined = true;
    dialog.close();
  };
  dialog.oncancel = () => void (hasDeclined = true);
  dialog.querySelector("form").onsubmit = () => {
    setKey(byId("key").value.trim());
    [byId("key").value, hasDeclined] = ["", false];
    onNewKey();
    entered.resolve();
    entered = Promise.withResolvers();
  };
}
