// Connects, asks for a key if the server wants one, and keeps the live panels fresh.

import { startChat } from "./chat.js";
import { byId, setText, sleep } from "./dom.js";
import { showOverview } from "./live.js";
import { ServerError, get, hasKey, setKey } from "./server.js";

const POLL_MS = 1000;

let props = null;
let chat = null;

function askForKey(problem) {
  const dialog = byId("key-dialog");
  setText(byId("key-problem"), problem);
  if (!dialog.open) dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
}

async function connect() {
  props = await get("props");
  setText(byId("model"), props.model_alias);
  byId("attach").hidden = !props.modalities.vision;
  byId("change-key").hidden = !hasKey();
  await (chat ??= startChat());
}

async function refresh() {
  if (!props) await connect();
  if (props.endpoint_slots) showOverview(await get("overview"));
  else await get("health");
  setText(byId("live-problem"), "The server was started with --no-slots, so it does not show what it is doing.");
  [byId("panels").hidden, byId("live-problem").hidden] = [!props.endpoint_slots, props.endpoint_slots];
  setText(byId("status"), "Ready");
}

byId("composer").onsubmit = (event) => event.preventDefault();
byId("change-key").onclick = () => askForKey("");
byId("key-dialog").querySelector("form").onsubmit = () => {
  setKey(byId("key").value.trim());
  byId("key").value = "";
};

for (;;) {
  try {
    if (!document.hidden || !props) await refresh();
  } catch (error) {
    props = null;
    byId("panels").hidden = true;
    setText(byId("status"), error instanceof ServerError ? error.message : "The server does not answer");
    if (error.code === 401) {
      await askForKey(hasKey() ? "The server refused that key." : "");
      continue;
    }
  }
  await sleep(POLL_MS);
}
