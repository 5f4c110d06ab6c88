// Shows the list of chats, and lets the user search, rename, delete, export and import them.

import { runningTurns, searchChats, updateChat } from "./chats.js";
import { NEW_CHAT, conversation } from "./conversation.js";
import { button, byId, html } from "./dom.js";
import { attempt, offerUndo } from "./notices.js";
import { stopReply } from "./reply.js";
import { onChange } from "./storage.js";
import { exportChats, importChats } from "./transfer.js";

let drawnFrom = "";
let newestDraw = 0;
let openId = null;

export function startChatList() {
  byId("show-chats").onclick = () => showList(!document.body.classList.contains("shows-chats"));
  byId("chat").addEventListener("pointerdown", () => showList(false));
  byId("new-chat").onclick = () => open(NEW_CHAT).then(() => byId("draft").focus());
  byId("search").oninput = draw;
  byId("export").onclick = () => attempt(exportChats);
  byId("import").onclick = () => byId("import-file").click();
  byId("import-file").onchange = async ({ target }) => {
    showList(false);
    await attempt(async () => open((await importChats(target.files[0])) ?? conversation.id));
    target.value = "";
  };
  onChange(({ chat, deletedTitle, hasErased }) => {
    const undo = () => updateChat(chat, { deletedAt: undefined }).then(() => open(chat));
    if (deletedTitle !== undefined) offerUndo(`“${deletedTitle}” is deleted.`, undo);
    if (chat || hasErased) draw();
  });
  conversation.addEventListener("change", () => openId === conversation.id || draw());
}

/** On a narrow screen the list covers the chat. */
function showList(isShown) {
  document.body.classList.toggle("shows-chats", isShown);
  byId("show-chats").setAttribute("aria-expanded", isShown);
}

function open(id) {
  showList(false);
  return conversation.open(id);
}

async function draw() {
  const [number, search] = [++newestDraw, byId("search").value];
  openId = conversation.id;
  const chats = await searchChats(search);
  const json = JSON.stringify([openId, Boolean(search), chats.map(({ id, title }) => [id, title])]);
  if (number !== newestDraw || json === drawnFrom || byId("chats").querySelector("input")) return;
  drawnFrom = json;
  const none = html("li", {}, html("small", {}, search ? "No chat has these words." : "No chats yet."));
  byId("chats").replaceChildren(...(chats.length ? chats.map(row) : [none]));
}

function row(chat) {
  const link = html(
    "a",
    { href: `#${chat.id}`, title: chat.title, dir: "auto", "aria-current": chat.id === openId },
    chat.title,
  );
  link.onclick = () => showList(false);
  return html(
    "li",
    {},
    link,
    button("✎", () => link.isConnected && rename(chat, link), {
      class: "quiet",
      title: "Rename",
      "aria-label": `Rename ${chat.title}`,
    }),
    button("×", () => attempt(() => remove(chat)), {
      class: "quiet",
      title: "Delete",
      "aria-label": `Delete ${chat.title}`,
    }),
  );
}

function rename({ id, title }, link) {
  const field = html("input", { value: title, maxlength: 200, "aria-label": "Title" });
  field.onkeydown = ({ key, isComposing }) => {
    if (key === "Escape") field.value = title;
    if (!isComposing && (key === "Escape" || key === "Enter")) field.blur();
  };
  field.onblur = () => {
    field.onblur = null;
    field.replaceWith(link);
    attempt(() => updateChat(id, { title: field.value.trim() || title }));
  };
  link.replaceWith(field);
  field.focus();
  field.select();
}

async function remove({ id, title }) {
  showList(false);
  await Promise.all((await runningTurns()).filter(({ chat }) => chat === id).map(stopReply));
  await updateChat(id, { deletedAt: Date.now() }, { deletedTitle: title }); // every tab then offers to undo it
}
