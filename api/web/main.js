// Starts the page. The stored chats come first, as they need no server.

import { startChatList } from "./chat_list.js";
import { eraseDeleted } from "./chats.js";
import { startComposer } from "./composer.js";
import { conversation } from "./conversation.js";
import { showProblem } from "./notices.js";
import { resumeAbandonedReplies } from "./reply.js";
import { startSettings } from "./settings.js";
import { watchServer } from "./status.js";
import { openStorage } from "./storage.js";
import { startTurns } from "./turns.js";

const ERASE_INTERVAL_MS = 60_000;

async function restore() {
  await openStorage(() =>
    showProblem("Close or reload the other tabs of this page, so that your chat can be brought up to date."),
  );
  showProblem("");
  await startSettings();
  await conversation.start();
  setInterval(eraseDeleted, ERASE_INTERVAL_MS);
  eraseDeleted();
}

addEventListener("unhandledrejection", ({ reason }) => showProblem(`The browser's storage failed: ${reason.message}`));
const restored = restore();
startTurns();
startChatList();
startComposer(restored);
watchServer(() => restored.then(resumeAbandonedReplies));
