// Turns the controls below the turns into the conversation's actions.

import { conversation } from "./conversation.js";
import { byId } from "./dom.js";
import { draft, forgetDraft, openDraft, showDraft, startDraft } from "./draft.js";
import { attempt } from "./notices.js";
import { checkSettings } from "./settings.js";
import { scrollToEnd } from "./turns.js";

let isBeginning = false;

/** `ready` settles once the stored chat is shown. A message that is sent before then waits for it. */
export function startComposer(ready) {
  startDraft();
  const begin = (action) => act(() => ready.then(() => beginReply(action)));
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    begin(send);
  };
  byId("draft").onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    begin(send);
  };
  addEventListener("keydown", ({ key, target }) => {
    if (key === "Escape" && !target.closest("dialog, nav"))
      attempt(() => (conversation.running ? conversation.stop() : cancelEdit()));
  });
  // Send and Stop take each other's place, so the second half of a double click would hit the other.
  byId("send").onclick = (event) => event.detail < 2;
  byId("stop").onclick = (event) => event.detail < 2 && act(() => conversation.stop());
  byId("continue").onclick = () => begin(() => conversation.continue());
  byId("regenerate").onclick = () => begin(() => conversation.regenerate());
  byId("cancel-edit").onclick = () => act(cancelEdit);
  conversation.addEventListener("change", draw);
}

/** The focus moves to the draft, as the button is about to be disabled or hidden. */
function act(action) {
  byId("draft").focus({ preventScroll: true });
  return attempt(action);
}

async function beginReply(action) {
  if (isBeginning || conversation.running || !checkSettings()) return;
  isBeginning = true;
  try {
    await action();
    scrollToEnd();
  } finally {
    isBeginning = false;
  }
}

async function send() {
  const { name, text, images } = draft();
  if (!text.trim() && !images.length) return;
  showDraft("", []);
  try {
    await conversation.send(text, images);
  } catch (error) {
    showDraft(text + draft().text, [...images, ...draft().images]);
    throw error;
  }
  if (draft().name !== name || !draft().text) await forgetDraft(name);
}

/** What was typed stays as that question's draft. */
function cancelEdit() {
  return conversation.open(conversation.id);
}

function draw() {
  const [last, isBusy, { edited }] = [conversation.turns.at(-1), Boolean(conversation.running), conversation];
  [byId("send").hidden, byId("stop").hidden] = [isBusy, !isBusy];
  byId("continue").hidden = byId("regenerate").hidden = Boolean(edited);
  byId("cancel-edit").hidden = !edited;
  byId("continue").disabled = isBusy || last?.role !== "assistant";
  byId("regenerate").disabled = isBusy || !last;
  openDraft(conversation.id, edited);
}
