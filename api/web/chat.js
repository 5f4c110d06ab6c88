// Shows the conversation, and turns the controls into its actions.

import { Conversation } from "./conversation.js";
import { byId, cachedShare, count, duration, html, percent, setText } from "./dom.js";

const SETTINGS = { system: "system", temperature: "temperature", maxTokens: "max-tokens" };
const NEAR_THE_END_PX = 40;

const conversation = new Conversation(scheduleDrawing, showProblem);
const articles = new WeakMap(); // each turn's element
let images = [];
let isScheduled = false;

export async function startChat() {
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    send();
  };
  byId("draft").onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send();
  };
  byId("draft").onpaste = (event) => byId("attach").hidden || attach(event.clipboardData.files);
  addEventListener("keydown", (event) => event.key === "Escape" && !byId("key-dialog").open && conversation.stop());
  // Send and Stop take each other's place, so the second half of a double click would hit the other.
  byId("send").onclick = (event) => event.detail < 2;
  byId("stop").onclick = (event) => event.detail < 2 && act(() => conversation.stop());
  for (const name of ["continue", "regenerate", "clear"]) {
    byId(name).onclick = () => conversation.reply || act(() => conversation[name]());
  }
  byId("attach").onclick = () => byId("files").click();
  byId("files").onchange = ({ target }) => attach(target.files).then(() => (target.value = ""));

  await conversation.restore();
  for (const [name, id] of Object.entries(SETTINGS)) {
    byId(id).value = conversation.settings[name];
    byId(id).oninput = () => {
      conversation.settings[name] = byId(id).value;
      conversation.save("settings");
    };
  }
}

/** Runs a button's action. The focus moves to the draft, as the button is about to be disabled or hidden. */
function act(action) {
  showProblem("");
  byId("draft").focus({ preventScroll: true });
  return action();
}

async function send() {
  const [text, sent] = [byId("draft").value, images];
  if (conversation.reply || !(text.trim() || sent.length)) return;
  byId("draft").value = "";
  showImages([]);
  byId("turns").scrollTop = byId("turns").scrollHeight;
  if (await act(() => conversation.send(text, sent))) return;
  byId("draft").value = [text, byId("draft").value].filter(Boolean).join("\n");
  showImages([...sent, ...images]);
}

async function attach(files) {
  for (const file of [...files]) {
    const reader = new FileReader();
    await new Promise((resolve) => {
      reader.onloadend = resolve;
      reader.readAsDataURL(file);
    });
    if (reader.error || !file.type.startsWith("image/")) showProblem(`${file.name} cannot be read as an image.`);
    else showImages([...images, reader.result]);
  }
}

function showImages(urls) {
  images = urls;
  const buttons = urls.map((src, index) => {
    const button = html("button", { type: "button" }, html("img", { src, alt: `Remove image ${index + 1}` }));
    button.onclick = () => act(() => showImages(urls.toSpliced(index, 1)));
    return button;
  });
  byId("attachments").replaceChildren(...buttons);
}

function showProblem(text) {
  setText(byId("problem"), text);
  byId("problem").hidden = !text;
}

function scheduleDrawing() {
  if (isScheduled) return;
  isScheduled = true;
  requestAnimationFrame(() => {
    isScheduled = false;
    draw();
  });
}

function draw() {
  const [list, turns, isBusy] = [byId("turns"), conversation.shownTurns, Boolean(conversation.reply)];
  const follows = list.scrollHeight - list.scrollTop - list.clientHeight < NEAR_THE_END_PX;
  const wanted = turns.map((turn) => articles.get(turn) ?? newArticle(turn));
  for (const article of [...list.children]) if (!wanted.includes(article)) article.remove();
  wanted.forEach((article, index) => article === list.children[index] || list.insertBefore(article, list.children[index]));
  for (const turn of turns.slice(-3)) fill(turn);
  if (follows) list.scrollTop = list.scrollHeight;

  list.setAttribute("aria-busy", isBusy);
  [byId("send").hidden, byId("stop").hidden] = [isBusy, !isBusy];
  byId("change-key").disabled = isBusy; // only the key that began a reply can stop it
  byId("continue").disabled = isBusy || turns.at(-1)?.role !== "assistant";
  byId("regenerate").disabled = byId("clear").disabled = isBusy || !turns.length;
}

function newArticle(turn) {
  const article = html(
    "article",
    { class: turn.role, "aria-label": turn.role === "user" ? "You" : "Reply" },
    ...(turn.images ?? []).map((src) => html("img", { src, alt: "An attached image" })),
    html("details", {}, html("summary", {}, "Reasoning"), html("div", { class: "reasoning" })),
    html("div", { class: "text", dir: "auto" }),
    html("footer", {}, html("div"), html("div")),
  );
  articles.set(turn, article);
  fill(turn);
  return article;
}

function fill(turn) {
  const part = (selector) => articles.get(turn).querySelector(selector);
  setText(part(".text"), turn.content);
  setText(part(".reasoning"), turn.reasoning ?? "");
  part("details").hidden = !turn.reasoning;
  part("footer").hidden = turn.role === "user";
  setText(part("footer").firstChild, figures(turn));
  setText(part("footer").lastChild, turn.miss?.explanation ?? "");
}

function figures({ timings, sources, progress, ending }) {
  if (!timings) return ending ?? (progress ? `Reading the prompt: ${percent(progress.processed / progress.total)}` : "Waiting");
  return [
    cachedShare(timings.cache_n, timings.cache_n + timings.prompt_n, sources),
    `read in ${duration(timings.prompt_ms)}`,
    timings.predicted_n > 1 && `${count(timings.predicted_n)} tokens at ${count(timings.predicted_per_second)}/s`,
    ending,
  ]
    .filter(Boolean)
    .join(" · ");
}
