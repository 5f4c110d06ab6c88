// Connects, asks for a key if the server wants one, and keeps the live panels fresh.

import { startChat } from "./chat.js";
import { byId, setText, sleep } from "./dom.js";
import { showOverview } from "./live.js";
import { ServerError, chooseModel, chosenModel, get, hasKey, ofModel, setKey } from "./server.js";

const POLL_MS = 1000;

let props = null;
let chat = null;

function askForKey(problem) {
  const dialog = byId("key-dialog");
  setText(byId("key-problem"), problem);
  if (!dialog.open) dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
}

/** Offers a router's models, and returns the `props` of the chosen one, or null while that is not loaded. */
async function modelProps() {
  const [models, select] = [(await get("models")).data, byId("models")];
  const names = models.map(({ id }) => id);
  if (!names.includes(chosenModel())) chooseModel((models.find(({ meta }) => meta) ?? models[0])?.id ?? "");
  if (String(names) !== String([...select.options].map(({ value }) => value))) {
    select.replaceChildren(...names.map((name) => new Option(name, name)));
  }
  [select.value, select.hidden] = [chosenModel(), false];
  const { meta, status } = models.find(({ id }) => id === chosenModel()) ?? {};
  if (meta) return get(ofModel("props"));
  setText(byId("status"), status?.value === "loading" ? "Loading" : (status?.error ?? "Not loaded"));
  return null;
}

async function connect() {
  const found = await get("props");
  props = found.role === "router" ? await modelProps() : found;
  setText(byId("model"), found.model_alias ?? "");
  byId("attach").hidden = !props?.modalities.vision;
  byId("change-key").hidden = !hasKey();
  await (chat ??= startChat());
}

async function refresh() {
  if (!props) await connect();
  if (!props) return (byId("panels").hidden = true);
  const hasPanels = props.endpoint_slots;
  if (hasPanels) showOverview(await get(ofModel("overview")));
  else await get("health");
  setText(byId("live-problem"), "The server was started with --no-slots, so it does not show what it is doing.");
  [byId("panels").hidden, byId("live-problem").hidden] = [!hasPanels, hasPanels];
  setText(byId("status"), "Ready");
}

byId("composer").onsubmit = (event) => event.preventDefault();
byId("models").onchange = ({ target }) => {
  chooseModel(target.value);
  props = null;
};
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
