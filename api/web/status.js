// Asks the server every second how it is, and shows that in the header and the live panels.

import { byId, setText, sleep } from "./dom.js";
import { askForKey, keyOrTimeout, startKeyDialog, stopAskingForKey } from "./key.js";
import { showOverview } from "./live.js";
import { showModels } from "./models.js";
import { ServerError, chooseModel, firstContact, get, ofModel } from "./server.js";

const POLL_MS = 1000;

let serverProps = null; // null until it has answered, and again after any failure
let modelProps = null;

function showStatus(text, isTrouble = false) {
  setText(byId("status"), text);
  byId("status").classList.toggle("trouble", isTrouble);
}

function hidePanels(reason = "") {
  byId("panels").hidden = true;
  setText(byId("live-problem"), reason);
}

async function connect() {
  const props = await get("props");
  const isRouter = props.role === "router";
  [serverProps, modelProps, byId("models").hidden] = [props, isRouter ? null : props, !isRouter];
  byId("attach").hidden = !props.modalities?.vision;
  if (!isRouter) chooseModel("");
  setText(byId("model"), props.model_alias ?? "");
  stopAskingForKey();
}

/** Returns false, with the reason as the status, if a router has not loaded the chosen model. */
async function isModelLoaded() {
  if (serverProps.role !== "router") return true;
  const { meta, status, architecture } = showModels((await get("models")).data) ?? {};
  byId("attach").hidden = !architecture?.input_modalities.includes("image");
  modelProps = meta ? (modelProps ?? (await get(ofModel("props")))) : null;
  if (meta && status.value !== "loading") return true;
  showStatus(status?.value === "loading" ? "Loading model" : (status?.error ?? "Not loaded"), Boolean(status?.error));
  return false;
}

async function refresh() {
  await get("health");
  if (!serverProps) await connect();
  const isLoaded = await isModelLoaded();
  firstContact.failure = null;
  if (!isLoaded) return hidePanels();
  if (!modelProps.endpoint_slots) {
    showStatus("Ready");
    return hidePanels("The server was started with --no-slots, so it does not show what it is doing.");
  }
  const overview = await get(ofModel("overview"));
  showOverview(overview);
  byId("panels").hidden = false;
  setText(byId("live-problem"), "");
  const isReady = overview.replicas.some((replica) => replica.is_ready);
  showStatus(
    overview.is_sleeping ? "Asleep" : isReady ? "Ready" : "The model does not answer",
    !isReady && !overview.is_sleeping,
  );
}

/** `whenConnected` is called after each poll that the server has answered. */
export async function watchServer(whenConnected) {
  startKeyDialog(() => {
    serverProps = null;
    firstContact.failure &&= new Error("the key has not been tried yet");
  });
  byId("models").onchange = ({ target }) => {
    chooseModel(target.value);
    modelProps = null;
  };
  for (;;) {
    try {
      if (!document.hidden || !serverProps) await refresh();
      whenConnected();
    } catch (error) {
      serverProps = null;
      firstContact.failure &&= error;
      hidePanels();
      if (error.code === 401) {
        showStatus("Needs an API key", true);
        askForKey();
        await keyOrTimeout();
        continue;
      }
      const words = error instanceof ServerError ? error.message : "The server does not answer";
      showStatus(words[0].toUpperCase() + words.slice(1), words !== "Loading model");
    }
    await sleep(POLL_MS);
  }
}
